"""The TFHE back end: it turns a graph into sums and table lookups, with no retraining.

`lower` is the way in. Small whole numbers go through `exact/`. Other values are rounded to the
cells of a table by `discretize`, at the cheapest resolution that `search` finds to be accurate.
"""
