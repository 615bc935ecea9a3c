"""The CKKS back end, from a graph to a circuit. `lower.py` is its entry.

`translate` turns the graph into operations of one level each. `search` and `planner` choose a
`plan` for them with the help of `precision/`, `layout/`, `bootstrap/` and `costs`, and `emit/`
writes the plan's instructions.
"""
