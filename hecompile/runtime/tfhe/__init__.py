"""TFHE keys, encryption and evaluation, on concrete-python."""
