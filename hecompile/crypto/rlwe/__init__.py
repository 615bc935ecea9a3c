"""Ring-LWE keys and ciphertexts, and the randomness that they are made from."""
