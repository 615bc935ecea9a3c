"""Exact circuits, for graphs in which every value is one of a few evenly spaced numbers.

Each such value sits at the centre of a lookup's cell, where no noise can move it.
"""
