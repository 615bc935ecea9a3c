"""Graph to circuit."""
