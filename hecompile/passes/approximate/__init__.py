"""The pass that replaces functions and maxima by polynomials."""
