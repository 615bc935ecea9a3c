"""From planned operations to instructions, by one pass for each job. `passes.py` has the order."""
