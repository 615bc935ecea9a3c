"""Tensors that derive from text inputs, which never enter the circuit as text.

Each element is a table on one element of an input, so encoders and imputers only compose tables.
When a number is needed at last, the client sends a flag for each word of the table, and the
server weighs the flags with the table's values. Those may be learned, and so they stay there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.elements import elements_of, ids_of, rows_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import Unsupported, check_size
from hecompile.frontend.builder.tensor import Tensor
from hecompile.ir.factors import Gather
from hecompile.runtime.interface.documents import Normalize, Tokenize
from hecompile.runtime.interface.head import Category
from hecompile.runtime.interface.vocabulary import Vocabulary

_ITSELF = object()
"""The default of a table that leaves other words as they are."""


@dataclass(frozen=True, eq=False)
class Cell:
    """A function of the word in element `column` of the input `source`."""

    source: str
    column: int
    table: Mapping[str, Any] = field(default_factory=dict)
    default: Any = _ITSELF
    gap: str | None = None
    """The word that stands for a missing value, if the model has one."""
    stages: tuple[Normalize | Tokenize, ...] = ()
    """What has been done to it as a document."""
    padding: str = ""
    """The token with which a tokenizer fills up the shorter documents of a batch."""

    @property
    def is_tokenized(self) -> bool:
        return any(isinstance(stage, Tokenize) for stage in self.stages)

    def at(self, word: Any) -> Any:
        return self.table.get(word, word if self.default is _ITSELF else self.default)

    def mapped(self, function: Callable[[Any], Any]) -> "Cell":
        """With `function` applied to every value. The cell must have been looked up before."""
        table = {word: function(value) for word, value in self.table.items()}
        return replace(self, table=table, default=function(self.default))

    def looked_up(self, labels: Mapping[Any, Any], default: Any) -> "Cell":
        if self.stages:
            raise Unsupported("reads tokens or normalized text, which only TfIdfVectorizer may")
        found = self.mapped(lambda value: labels.get(value, default))
        if self.default is not _ITSELF:
            return found
        gap = _gap(list(labels)) if self.gap is None else self.gap
        return replace(found, table={**labels, **found.table}, gap=gap)


def _gap(keys: Sequence[str]) -> str | None:
    """Exporters spell a missing value as `str` does, and scikit-learn lists None last."""
    if known := [word for word in ("", "nan", "<NA>") if word in keys]:
        return known[0]
    return "None" if keys[-1:] == ["None"] and keys != sorted(keys) else None


def chosen(condition: Cell, yes: Any, no: Any) -> Cell:
    """`yes` where `condition` holds, else `no`. Each is a constant, or a cell of the same word."""
    cells = [condition, *(x for x in (yes, no) if isinstance(x, Cell))]
    if len({(cell.source, cell.column, cell.stages) for cell in cells}) > 1:
        raise Unsupported("chooses one column's text by another column")

    def choose(word: Any) -> Any:
        branch = yes if condition.at(word) else no
        return branch.at(word) if isinstance(branch, Cell) else branch

    table = {word: choose(word) for cell in cells for word in cell.table}
    return replace(condition, table=table, default=choose(_ITSELF))


@dataclass(frozen=True, eq=False)
class Cells:
    """A tensor whose `ids` name a row of the batch and one of `cells`."""

    builder: GraphBuilder
    dtype: np.dtype[Any]
    ids: Indices
    cells: tuple[Cell, ...]

    @classmethod
    def of_input(cls, builder: GraphBuilder, source: str, ids: Indices) -> "Cells":
        """`ids` number the elements of one row of the input from 0."""
        cells = (Cell(source, column) for column in range(elements_of(ids).max() + 1))
        return cls(builder, np.dtype(object), ids, tuple(cells))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape

    @property
    def ndim(self) -> int:
        return self.ids.ndim

    @property
    def size(self) -> int:
        return self.ids.size

    def moved(self, ids: Indices) -> "Cells":
        """A rearrangement of the tensor's ids, without the cells that it no longer holds."""
        kept, places = np.unique(elements_of(ids), return_inverse=True)
        ids = ids_of(places.reshape(ids.shape), rows_of(ids))
        return replace(self, ids=ids, cells=tuple(self.cells[place] for place in kept))

    def changed(self, change: Callable[[Cell], Cell], dtype: DTypeLike) -> "Cells":
        return replace(self, dtype=np.dtype(dtype), cells=tuple(map(change, self.cells)))

    def numbers(self) -> Tensor:
        """The same values in the circuit. A word whose value is NaN has no answer."""
        if self.dtype.kind == "O":
            raise Unsupported(
                "reads text, which must first pass an encoder or a vectorizer; see docs/inputs.md"
            )
        return self._weighed(1, lambda values: sparse.csr_array(values[None]), self.dtype)[..., 0]

    def one_hot(self, values: Iterable[Any], strict: bool) -> Tensor:
        """`self[..., None] == values`. If `strict`, a word that gives none has no answer."""
        places = {value: place for place, value in enumerate(values)}
        width, other = max(places.values()) + 1, np.nan if strict else -1
        numbered = self.changed(lambda cell: cell.looked_up(places, other), np.float64)

        def flags(at: Floats) -> sparse.csr_array:
            return Gather.select(np.nan_to_num(at, nan=-1).astype(np.int64), width).weight.T

        return numbered._weighed(width, flags, np.float32)

    def _weighed(self, width: int, weights: Callable[[Floats], Any], dtype: DTypeLike) -> Tensor:
        """`weights` gives a column of `width` numbers for each of a table's values."""
        check_size((*self.shape, width))
        builder, starts = self.builder, np.empty(len(self.cells), np.int64)
        for step, places in self._steps():
            name = builder.add_input(step, (len(places), step.width))
            blocks, biases = [], []
            for cell in (self.cells[place] for place in places):
                values = np.array([cell.default, *map(cell.at, step.vocabulary.words)], np.float64)
                matrix = sparse.csc_array(weights(values))
                matrix.data[~np.isfinite(matrix.data)] = 0
                blocks.append(matrix[:, 1:] - matrix[:, np.zeros(step.width, np.int64)])
                biases.append(matrix[:, [0]].toarray().ravel())
            node = builder.linear(
                builder.elements.start[name] + np.arange(len(places) * step.width),
                [Gather(sparse.csr_array(sparse.block_diag(blocks)))],
                np.concatenate(biases),
                (len(places), width),
            )
            starts[places] = builder.elements.start[node] + width * np.arange(len(places))
        elements = starts[elements_of(self.ids)][..., None] + np.arange(width)
        return Tensor.of(builder, ids_of(elements, rows_of(self.ids)[..., None]), dtype)

    def _steps(self) -> Iterable[tuple[Category, list[int]]]:
        """A step for each set of cells that share an input and a vocabulary, and their places."""
        alike = defaultdict(list)
        for place, cell in enumerate(self.cells):
            words = tuple(sorted(cell.table))
            unanswered = tuple(word for word in words if not np.isfinite(cell.table[word]))
            strict = not np.isfinite(cell.default)
            alike[cell.source, Vocabulary(words, cell.gap or ""), strict, unanswered].append(place)
        for (source, vocabulary, strict, unanswered), places in alike.items():
            columns = np.array([self.cells[place].column for place in places])
            name = self.builder.fresh_name("category")
            yield Category(name, source, columns, vocabulary, strict, unanswered), places


def joined(parts: Sequence[Cells], axis: int) -> Cells:
    starts = np.cumsum([0, *(len(part.cells) for part in parts)])
    ids = [part.ids + ids_of(start, 0) for part, start in zip(parts, starts, strict=False)]
    cells = tuple(cell for part in parts for cell in part.cells)
    return replace(parts[0], ids=np.concatenate(ids, axis), cells=cells)
