"""TFHE circuits: sums and table lookups, run by concrete-python."""
