"""Arithmetic on polynomials modulo a chain of primes, with no notion of a secret.

`Polynomials` in a `Context` is the plain interface. Below it, `Arithmetic` works on the stacks of
any `Device`, and `cpu/` and `cuda/` hold the two devices' kernels.
"""
