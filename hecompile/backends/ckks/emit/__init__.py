"""From planned operations to a circuit's instructions."""
