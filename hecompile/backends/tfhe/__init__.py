"""The TFHE back end: quantization after training, and table lookups."""
