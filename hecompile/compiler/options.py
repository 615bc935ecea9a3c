"""The options of `compile`, checked before any work."""

from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real
from typing import Any

from hecompile.errors import OptionError

_CHOICES: dict[str, tuple[Any, ...]] = {
    "task": (None, "classification", "regression"),
    "backend": ("auto", "ckks", "tfhe"),
    "quantize": ("none", "pow2"),
    "security": (128, 192, 256),
    "public_key": (None, True, False),
}


@dataclass(frozen=True)
class Options:
    input_range: tuple[float, float] | None
    batch_size: int
    tolerance: float
    task: str | None
    backend: str
    quantize: str
    security: int
    public_key: bool | None
    memory_bytes: int | None

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """Numbers of any type become Python's own, which a report can hold."""
        for name, choices in _CHOICES.items():
            if not isinstance(given[name], str | Real | None) or given[name] not in choices:
                raise _refusal(name, given[name], f"one of {', '.join(map(repr, choices))}")
            given[name] = choices[choices.index(given[name])]
        tolerance, memory = given["tolerance"], given["memory_bytes"]
        if not _is_number(tolerance) or not 0 < tolerance < 1:
            raise _refusal("tolerance", tolerance, "a share between 0 and 1, such as 0.01")
        given["tolerance"] = float(tolerance)
        given["batch_size"] = _positive("batch_size", given["batch_size"])
        given["memory_bytes"] = None if memory is None else _positive("memory_bytes", memory)
        if given["input_range"] is not None:
            given["input_range"] = _range(given["input_range"])
        if given["backend"] == "tfhe" and given["quantize"] == "pow2":
            raise OptionError(
                "--quantize pow2 is for CKKS, and TFHE quantizes by itself; leave one of them out"
            )
        return cls(**given)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)


def _positive(name: str, value: Any) -> int:
    if not _is_number(value) or not (isinstance(value, Integral) or value % 1 == 0) or value < 1:
        raise _refusal(name, value, "a whole number of at least 1")
    return int(value)


def _range(value: Any) -> tuple[float, float]:
    try:
        low, high = value
    except (TypeError, ValueError):
        low = high = None
    if not (_is_number(low) and _is_number(high) and low < high):
        raise _refusal("input_range", value, "two finite numbers, the lower first")
    return float(low), float(high)


def _refusal(name: str, value: Any, wanted: str) -> OptionError:
    return OptionError(f"{name} must be {wanted}, not {value!r}")
