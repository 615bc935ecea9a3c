"""One party's side of training, from the greeting to its saved half."""

import hashlib
from typing import Any

import msgspec
import numpy as np

from hecompile.boosting import greeting
from hecompile.boosting.alignment import align
from hecompile.boosting.checkpoints import Checkpoint, digest_of
from hecompile.boosting.gradients import fixed, gradients, objective_of, targets_of
from hecompile.boosting.growing import Grower
from hecompile.boosting.half import Half
from hecompile.boosting.routing import predict
from hecompile.boosting.settings import Settings, agreed, checked
from hecompile.boosting.table import Table
from hecompile.common.disk import PathLike
from hecompile.common.progress import announce
from hecompile.crypto.twoparty.channel import Channel, play_both
from hecompile.crypto.twoparty.party import Party
from hecompile.errors import FileError, InputError, OptionError
from hecompile.runtime.formats.half_file import HalfFile

_DONE = b"."


def train(table: Table, channel: Channel, *, output: PathLike | None = None, **given: Any) -> Half:
    """Train with the party at the other end of `channel`. Exactly one `table` has labels.

    The settings are `trees`, `depth`, `learning_rate`, `reg_lambda`, `min_child_weight`, `bins` and
    `objective`, and either party may give them. With an `output`, the half is saved there, and the
    same call resumes a broken run from the checkpoint beside it.
    """
    given, checkpoint = prepare(table, output, given)
    settings, other_columns = _agree(channel, table, given)
    table = table.rows(align(channel, table.ids))
    rows, labels, targets = len(table.ids), None, np.zeros(len(table.ids))
    if table.labels is not None:
        labels, targets = targets_of(table.labels, settings.objective)
    is_text = {name: column.dtype == object for name, column in table.columns.items()}
    blank = Half(
        settings=settings,
        id_name=table.id_name,
        is_text=is_text,
        labels=labels,
        rows=rows,
        table_digest=digest_of(table),
    )
    half = checkpoint.resume(channel, blank)

    party = Party(channel, 0 if labels else 1)
    grower = Grower(party, table.columns, rows, other_columns, settings)
    first = labels.base if labels and settings.objective == "binary" else 0.0
    scores, wanted, pending = fixed(np.full(rows, first)), fixed(targets), half.trees
    for number in range(len(half.trees), settings.trees):
        announce("Growing trees", number, settings.trees)
        scores += predict(party, pending, table.columns, rows, grower.widths.scores)
        tag = hashlib.sha256(party.session + number.to_bytes(4)).hexdigest()[:32]
        pending = (
            grower.grow(gradients(party, scores, wanted, settings, grower.widths.sums), tag),
        )
        half = msgspec.structs.replace(half, trees=half.trees + pending)
        checkpoint.keep(half)
    announce("Growing trees", settings.trees, settings.trees)

    # Neither replaces its output until both can finish, nor drops its checkpoint until both have.
    channel.exchange(_DONE)
    if output is not None:
        half.save(output)
    channel.exchange(_DONE)
    checkpoint.remove()
    return half


def prepare(
    table: Table, output: PathLike | None, given: dict[str, Any]
) -> tuple[dict[str, Any], Checkpoint]:
    """All that can be checked without the other party. Returns the settings to propose."""
    given = checked(given)
    if table.labels is not None:
        given["objective"] = objective_of(table.labels, given.get("objective"))
    elif not table.columns:
        raise InputError("the table has no column but its ids")
    if output is not None and (kind := HalfFile.kind_at(output)) not in (None, HalfFile.kind):
        raise FileError(f"{output} holds another kind of file ({kind}); write to another path")
    return given, Checkpoint(output)


def _agree(channel: Channel, table: Table, given: dict[str, Any]) -> tuple[Settings, int]:
    """The settings, and how many columns the other party has."""
    ours = greeting.Training(table.labels is not None, len(table.columns), given)
    theirs = greeting.greet(channel, "boost", ours)
    if ours.has_labels == theirs.has_labels:
        who = "both parties have" if ours.has_labels else "neither party has"
        raise OptionError(f"{who} labels; exactly one must give --label")
    return agreed(given, theirs.settings), theirs.columns


def train_together(first: Table, second: Table, **settings: Any) -> tuple[Half, Half]:
    """Play both parties in this process, with the real cryptography."""
    return play_both(
        lambda channel: train(first, channel, **settings), lambda channel: train(second, channel)
    )
