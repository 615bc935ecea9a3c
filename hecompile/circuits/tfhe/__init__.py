"""TFHE circuits of sums and table lookups: their instructions, and the ways to run them.

`simulator` runs one in the clear. `mlir` writes it out for Zama's Concrete, which `native` drives
in a `worker` process. Choosing a circuit for a model belongs in `backends/tfhe`.
"""
