"""Ring-LWE on integer polynomials: randomness, keys, ciphertexts, encryption and key switching.

Whatever holds for every way of encoding a message goes here.
"""
