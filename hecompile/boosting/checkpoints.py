"""The half so far, kept after every tree, and the point from which two parties can resume."""

import hashlib
from pathlib import Path

import msgspec

from hecompile.boosting.greeting import Progress, swap
from hecompile.boosting.half import Half
from hecompile.boosting.table import Table
from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.crypto.twoparty.channel import Channel
from hecompile.errors import FileError


def digest_of(table: Table) -> str:
    digest = hashlib.sha256(repr([table.ids, list(table.columns)]).encode())
    for column in (*table.columns.values(), table.labels):
        if column is not None:
            digest.update(repr(column.tolist()).encode() if column.dtype == object else column.data)
    return digest.hexdigest()


class Checkpoint:
    """The file beside an `output`. With no output, nothing is kept."""

    def __init__(self, output: PathLike | None) -> None:
        self.path = None if output is None else Path(f"{output}.checkpoint")
        # An empty file is what being killed during the very first write leaves.
        if self.path and self.path.exists() and self.path.stat().st_size:
            self._saved: Half | None = Half.load(self.path)
        else:
            self._saved = None

    def resume(self, channel: Channel, blank: Half) -> Half:
        """`blank` with the trees that both parties have kept. Neither gives up more than one."""
        trees = self._saved.trees if self._saved else ()
        fits = not self._saved or msgspec.structs.replace(self._saved, trees=()) == blank
        theirs = swap(channel, Progress([tree.tag for tree in trees], fits))
        if not fits:
            raise FileError(
                f"{self.path} is from a run with other rows or settings; repeat that run to finish "
                "it, or have both parties delete their checkpoints to start again"
            )
        if not theirs.can_start:
            raise FileError(
                "the other party's checkpoint is from a run with other rows or settings; repeat "
                "that run to finish it, or have both parties delete their checkpoints"
            )
        shared = sum(tree.tag == tag for tree, tag in zip(trees, theirs.tags, strict=False))
        if max(len(trees), len(theirs.tags)) > shared + 1:
            raise FileError(
                f"the checkpoint here has {len(trees)} trees and the other's {len(theirs.tags)}, "
                f"of which {shared} match; give each the -o of the broken run, or have both delete "
                "their checkpoints to start again"
            )
        return msgspec.structs.replace(blank, trees=trees[:shared])

    def keep(self, half: Half) -> None:
        if self.path:
            half.save(self.path)

    def remove(self) -> None:
        if self.path:
            with disk.explaining(f"remove {self.path}"):
                self.path.unlink(missing_ok=True)
