"""The CKKS back end: layouts, scales and parameters."""
