"""From a graph to a hybrid circuit of whole numbers. `lower.lower` is the way in.

`waves` orders the graph, `builder` keeps the registers with their proven bounds, `products`,
`functions` and `tables` translate the nodes, and `widths` gives each register its modulus.
"""
