"""Where values lie in ciphertexts, and the rotations that move them."""
