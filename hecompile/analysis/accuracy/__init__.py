"""The promise that a tolerance makes, and how far a program is from breaking it.

`meaning` reads what a model's outputs are, `quantities` and `decisions` measure the clauses for
each kind, `promise` joins them, and `judge` applies them to the rows that a compilation held out.
"""

from hecompile.analysis.accuracy.clauses import SCORE_SLACK
from hecompile.analysis.accuracy.judge import FAR, Judge
from hecompile.analysis.accuracy.promise import Accuracy

__all__ = ["FAR", "SCORE_SLACK", "Accuracy", "Judge"]
