"""One party's half of a boosted model: its own splits, and its shares of all the leaves."""

import hashlib
import os
from typing import Annotated

import msgspec
import numpy as np

from hecompile.boosting.settings import Settings
from hecompile.boosting.splits import Split
from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.errors import FileError
from hecompile.runtime.formats.half_file import HalfFile
from hecompile.runtime.formats.stored_file import Header


class Tree(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A full tree. Node `i` has the children `2 * i + 1`, on the left, and `2 * i + 2`."""

    tag: str
    """Names this growing of the tree. The two halves of one tree have the same."""
    splits: tuple[Split | None, ...]
    """None where the other party owns the split."""
    leaves: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    """Shares modulo 2**64."""


class Labels(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What only the party with the labels knows. A margin is `base + scale * (sum of leaves)`."""

    base: float
    scale: float = 1.0
    classes: tuple[str, ...] = ()
    """A binary model's score is the probability of the second."""


class Half(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Alone it predicts nothing. The files of the two halves together are the whole model."""

    settings: Settings
    id_name: str
    is_text: dict[str, bool]
    """For each of this party's columns."""
    labels: Labels | None
    rows: int
    """How many ids the parties had in common."""
    table_digest: str
    """Of those rows of this party's, so that a run is resumed only on the same."""
    trees: tuple[Tree, ...] = ()

    def __post_init__(self) -> None:
        leaves = 1 << self.settings.depth
        for tree in self.trees:
            fits = (len(tree.splits) + 1, len(tree.leaves)) == (leaves, leaves)
            own = (split for split in tree.splits if split and split.column)
            known = all(self.is_text.get(s.column) == (s.category is not None) for s in own)
            if not (fits and known and max(tree.leaves) < 2**64):
                raise ValueError("a tree does not fit the model's depth or columns")

    @property
    def id(self) -> str:
        """The same for the two halves of one model, and for no others."""
        return hashlib.sha256(" ".join(tree.tag for tree in self.trees).encode()).hexdigest()

    @property
    def used_columns(self) -> dict[str, bool]:
        """`is_text` for the columns that some split reads."""
        used = {split.column for tree in self.trees for split in tree.splits if split}
        return {name: is_text for name, is_text in self.is_text.items() if name in used}

    def save(self, path: PathLike) -> None:
        """Write it whole or not at all. Only its owner can read a new file."""
        model = np.frombuffer(msgspec.json.encode(self), np.uint8)
        file = HalfFile(Header(HalfFile.kind, self.id), [{"model": model}])
        if os.path.lexists(path):
            file.save(path)
        else:
            with disk.creating_private(path) as draft:
                draft.writelines(file.pieces())

    @staticmethod
    def load(path: PathLike) -> "Half":
        try:
            (block,) = HalfFile.load(path).blocks
            return msgspec.json.decode(block["model"].tobytes(), type=Half)
        except (KeyError, ValueError, msgspec.DecodeError) as error:
            raise FileError(f"{path} does not hold a valid half of a model: {error}") from error

    @staticmethod
    def of(source: "Half | PathLike") -> "Half":
        return source if isinstance(source, Half) else Half.load(source)

    def __repr__(self) -> str:
        return f"<Half of model {self.id[:8]}, {len(self.trees)} trees>"


def require_partners(ours: tuple[str, bool], theirs: tuple[str, bool]) -> None:
    """Check two halves, each given by its id and by whether it has the labels."""
    if ours[0] != theirs[0]:
        raise FileError(
            f"the halves belong to different models, {ours[0][:8]} and {theirs[0][:8]}; use the "
            "two files that one run of `hecompile boost` wrote"
        )
    if ours[1] == theirs[1]:
        raise FileError("both halves are the same party's; one must be the other party's")
