"""What CKKS adds to ring-LWE: real numbers in slots, and a model of their noise."""
