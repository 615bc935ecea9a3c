"""An update as one vector, and the way back to the arrays that it came from."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, log2
from typing import Self

import numpy as np

from hecompile.common.arrays import Arrays, Floats
from hecompile.errors import InputError
from hecompile.federated.messages import digest

_EXTREME = 1e100


@dataclass(frozen=True, eq=False)
class Update:
    """What one member contributes to the mean."""

    values: Floats
    layout: bytes
    """The digest of its arrays' names and shapes, on which the members must agree."""
    weight: float
    """Its number of examples."""
    norm: float
    """By which its owner clips it."""

    @classmethod
    def of(cls, arrays: Arrays, weight: float = 1) -> Self:
        if not 1 / _EXTREME <= weight <= _EXTREME:
            raise InputError(f"an update's weight is a positive number of examples, not {weight}")
        if not arrays or any(array.dtype.kind not in "fiub" for array in arrays.values()):
            raise InputError("an update is one or more arrays of real numbers")
        flat = [np.asarray(arrays[name], np.float64).ravel() for name in sorted(arrays)]
        layout = repr([(name, arrays[name].shape) for name in sorted(arrays)]).encode()
        values = flat[0] if len(flat) == 1 else np.concatenate(flat)
        if not (size := float(np.sqrt(np.vdot(values, values)))) < _EXTREME:
            raise InputError("an update holds NaN, an infinity, or a number past 1e100")
        return cls(values, digest(layout), float(weight), size)

    @cached_property
    def id(self) -> bytes:
        return digest(self.values.data)

    @property
    def norm_exponent(self) -> int | None:
        return ceil(log2(self.norm)) if self.norm > 1 / _EXTREME else None


def shaped_like(arrays: Arrays, values: Floats) -> dict[str, Floats]:
    """`values`, in the order of an `Update`, as arrays with these names and shapes."""
    names = sorted(arrays)
    pieces = np.split(values, np.cumsum([arrays[name].size for name in names])[:-1])
    by_name = dict(zip(names, pieces, strict=True))
    return {name: by_name[name].reshape(array.shape) for name, array in arrays.items()}
