"""Tree ensembles: their operators, and their comparisons as sums and products of clients' digits.

`operators`, `ensemble` and `scores` import trees as rules. `thresholds` and `rules` trace those
back to the model's inputs, and `rewrite` computes them, by way of `packed` or `grid`.
"""
