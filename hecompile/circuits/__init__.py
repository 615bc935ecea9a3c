"""Compiled circuits: their instructions, and how to verify, evaluate and simulate them."""
