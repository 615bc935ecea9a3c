"""What CKKS adds to ring-LWE: real numbers in slots, their noise, and what that noise reveals."""
