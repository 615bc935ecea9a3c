"""CKKS circuits: lists of instructions on stacks of ciphertexts."""
