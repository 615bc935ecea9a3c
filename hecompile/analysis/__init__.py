"""Functions that measure a graph and change nothing."""
