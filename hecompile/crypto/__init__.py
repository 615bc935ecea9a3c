"""Lattice cryptography. It knows no circuit, file or model."""
