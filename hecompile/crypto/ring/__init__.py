"""Arithmetic on polynomials modulo a chain of primes, on a CPU or a GPU."""
