"""Boosted trees, trained and used by two parties that hold different columns of the same people.

After Lu et al., "Squirrel" (2023), on `hecompile.crypto.twoparty`. Each party runs, say:

    table = boosting.read_table("bank.csv", id="customer", label="default")
    with boosting.Listener(8000) as listener, listener.accept() as channel:
        half = boosting.train(table, channel, trees=50, depth=4, output="bank.half")

docs/boosting.md says who learns what.
"""

from hecompile.boosting.half import Half
from hecompile.boosting.merging import merge
from hecompile.boosting.scoring import Scores, read_rows, score, score_together
from hecompile.boosting.table import Table, read_table
from hecompile.boosting.training import train, train_together
from hecompile.runtime.http.sockets import Listener, connect

__all__ = [
    "Half",
    "Listener",
    "Scores",
    "Table",
    "connect",
    "merge",
    "read_rows",
    "read_table",
    "score",
    "score_together",
    "train",
    "train_together",
]
