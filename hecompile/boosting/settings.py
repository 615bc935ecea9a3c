"""The settings of training, and the widths of the shares that follow from them."""

from dataclasses import dataclass
from math import ceil
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from hecompile.errors import OptionError

Objective = Literal["binary", "regression"]

FRACTION_BITS = 16
"""Of scores, gradients, Hessians and leaves. A regression's labels have a deviation near 1."""
ONE = 1 << FRACTION_BITS
STEP_BITS = 6
"""A leaf's weight, before the learning rate, is held to about two to this power."""
MOST_ROWS = 1 << 24


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """With XGBoost's meanings and defaults."""

    trees: Annotated[int, Meta(ge=1, le=10_000)] = 100
    depth: Annotated[int, Meta(ge=1, le=10)] = 6
    learning_rate: Annotated[float, Meta(ge=1e-4, le=1)] = 0.3
    reg_lambda: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    min_child_weight: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    bins: Annotated[int, Meta(ge=2, le=1024)] = 256
    objective: Objective = "binary"

    @property
    def score_bits(self) -> int:
        """Enough for any sum of leaves and the first score, with its sign and a spare bit."""
        reach: float = self.trees * self.learning_rate * (2**STEP_BITS + 2) + 32
        return ceil(reach).bit_length() + FRACTION_BITS + 2


def checked(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that are not None, in their own types. Refuses any that make no sense."""
    plain = {
        name: value.item() if hasattr(value, "item") else value
        for name, value in given.items()
        if value is not None
    }
    try:
        settings = msgspec.convert(plain, Settings)
    except msgspec.ValidationError as error:
        raise OptionError(f"a setting is not valid: {str(error).replace('$.', '')}") from error
    return {name: getattr(settings, name) for name in plain}


def agreed(ours: dict[str, Any], theirs: dict[str, Any]) -> Settings:
    """Either party may give a setting. Where both do, they must give the same."""
    theirs = checked(theirs)
    if differing := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        found = "; ".join(
            f"{name} is {ours[name]} here and {theirs[name]} there" for name in differing
        )
        raise OptionError(f"the parties' settings differ: {found}. One may leave them to the other")
    return Settings(**ours | theirs)


@dataclass(frozen=True)
class Widths:
    """The bits of the shares in one training."""

    largest_sum: int
    """Any sum of gradients, or of Hessians plus lambda, is below two to this power.

    A logistic gradient is below 1. Residuals have a mean square of at most 1, which no tree raises.
    """
    scores: int

    @staticmethod
    def of(rows: int, settings: Settings) -> "Widths":
        largest = max(rows + 1 + ceil(settings.reg_lambda), ceil(settings.min_child_weight), 8)
        largest_sum = largest.bit_length() + FRACTION_BITS
        return Widths(largest_sum, max(settings.score_bits, largest_sum + 2))

    @property
    def sums(self) -> int:
        return self.largest_sum + 2
