"""Scoring rows with the two halves of a model, for one of the two parties."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hecompile.boosting import greeting
from hecompile.boosting.alignment import align
from hecompile.boosting.gradients import fixed
from hecompile.boosting.half import Half, require_partners
from hecompile.boosting.routing import predict
from hecompile.boosting.settings import ONE
from hecompile.boosting.table import Table, read_table
from hecompile.common.arrays import Floats
from hecompile.common.disk import PathLike
from hecompile.common.progress import announce
from hecompile.crypto.twoparty.channel import Channel, play_both
from hecompile.crypto.twoparty.party import Party
from hecompile.errors import InputError, OptionError


@dataclass(frozen=True, eq=False)
class Scores:
    """In the order of the receiver's table."""

    ids: list[str]
    values: Floats
    """Probabilities, or a regression's values. NaN where the other party lacks the id."""


def read_rows(half: Half | PathLike, source: Any, id: str | None = None) -> Table:
    """The columns that `half` needs, from anything that `read_table` takes."""
    half = Half.of(half)
    return read_table(source, id=id or half.id_name, columns=half.used_columns)


def score(half: Half | PathLike, rows: Any, channel: Channel, *, receives: bool) -> Scores | None:
    """Score the ids that both parties have. Exactly one `receives`; the other gets None.

    `rows` is a table, or what `read_rows` takes.
    """
    half = Half.of(half)
    table = rows if isinstance(rows, Table) else read_rows(half, rows)
    for name, is_text in half.used_columns.items():
        if name not in table.columns or (table.columns[name].dtype == object) != is_text:
            raise InputError(
                f"the rows need a column {name!r} of {'text' if is_text else 'numbers'}"
            )
    ours = greeting.Scoring(half.id, half.labels is not None, receives)
    theirs = greeting.greet(channel, "score", ours)
    require_partners((ours.model, ours.has_labels), (theirs.model, theirs.has_labels))
    if ours.receives == theirs.receives:
        who = "both parties ask" if receives else "neither party asks"
        raise OptionError(f"{who} for the scores; exactly one must give -o")

    common = align(channel, table.ids)
    announce("Scoring")
    party, labels = Party(channel, 0 if half.labels else 1), half.labels
    # The other party may learn the first score only as a part of whole scores.
    bits = 64 if receives != bool(labels) else half.settings.score_bits
    sums = predict(party, half.trees, table.rows(common).columns, len(common), bits)
    if not receives:
        if labels:
            sums += fixed(labels.base / labels.scale)
            channel.send(np.array([labels.scale]))
        party.send(sums, bits)
        return None
    if labels:
        base, scale = labels.base, labels.scale
    else:
        base, scale = 0.0, float(channel.receive_array(np.float64, 1)[0])
    margins = base + party.learn(sums, bits) / ONE * scale
    values = np.full(len(table.ids), np.nan)
    is_binary = half.settings.objective == "binary"
    values[common] = np.exp(-np.logaddexp(0, -margins)) if is_binary else margins
    return Scores(table.ids, values)


def score_together(
    first: Half | PathLike, rows: Any, second: Half | PathLike, others: Any
) -> Scores:
    """Play both parties in this process. The first receives the scores."""
    found, _ = play_both(
        lambda channel: score(first, rows, channel, receives=True),
        lambda channel: score(second, others, channel, receives=False),
    )
    assert found
    return found
