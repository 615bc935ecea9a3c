"""CKKS keys, encryption and evaluation."""
