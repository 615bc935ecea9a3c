"""Circuits that a client and a server compute together, on shares of whole numbers.

`instructions` defines them, `protocol` runs them, `simulator` gives their meaning in the clear,
and `costs` counts their traffic.
"""
