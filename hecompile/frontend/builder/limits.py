"""Why a node is refused, and the sizes past which a model is."""

from collections.abc import Sequence
from math import prod

from hecompile.errors import ModelError

MAX_NODES = 200_000
"""In the model with its functions inlined, and in the graph."""
MAX_TENSOR_ELEMENTS = 1 << 26
MAX_GRAPH_ELEMENTS = 1 << 28
"""In all of the graph's values together, for one row."""


class Unsupported(Exception):
    """One node cannot be lowered. The text completes a sentence that starts with the node."""


class MixesRows(Unsupported):
    def __init__(self) -> None:
        super().__init__("mixes the rows of a batch, or treats them differently")


class NotConstant(Unsupported):
    """The node needs a value at compile time that depends on the model's inputs."""

    def __init__(self, reason: str, value: str) -> None:
        super().__init__(reason)
        self.value = value
        """Its name in the model."""


class TooLarge(ModelError):
    """A limit is passed. The text completes a sentence that starts with the node or the input."""


class TooManyValues(TooLarge):
    """One tensor is too large. Its size counts all the rows that the model is traced on."""


def check_size(shape: Sequence[int], limit: int = MAX_TENSOR_ELEMENTS) -> None:
    if (size := prod(map(int, shape))) > limit:
        raise TooManyValues(
            f"needs {size:,} values at once, and the limit is {limit:,}; export a smaller model"
        )
