"""The bootstrapping procedure, and where in a circuit it goes."""
