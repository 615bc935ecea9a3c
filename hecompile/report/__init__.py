"""What the compiler tells its user."""
