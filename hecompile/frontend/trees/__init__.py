"""Tree ensembles, as products of comparisons that the client makes against a grid."""

from hecompile.frontend.trees.grid import refinements

__all__ = ["refinements"]
