"""From what a circuit's outputs decrypt to, to the values that the client's last steps read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hecompile.common.arrays import Floats, Values

ALARM_LEVEL = 1.25
"""An alarm stays within [-1, 1] while every value that it watches is in its interval."""


@dataclass(frozen=True, eq=False)
class ColumnCoding:
    """Column `i` is sent as `(value - offset[i]) / unit[i]`, and read in multiples of `step[i]`.

    A decrypted value carries noise from which its key can be solved (Li and Micciancio, 2021),
    so it is rounded before anyone sees it. A step of 0 leaves it as it is.
    """

    offset: Floats
    unit: Floats
    step: Floats

    def __post_init__(self) -> None:
        fields = np.array([self.offset, self.unit, self.step], np.float64)
        if fields.ndim != 2 or not np.isfinite(fields).all() or (fields[1:] < 0).any():
            raise ValueError("an output's coding is not valid")

    def decode(self, sent: Floats) -> Floats:
        step = np.where(self.step > 0, self.step, 1)
        values = sent * self.unit + self.offset
        return np.where(self.step > 0, np.rint(values / step) * step, values)


@dataclass(frozen=True, eq=False)
class Decoding:
    codings: Mapping[str, ColumnCoding] = field(default_factory=dict)
    """By circuit output. One that is not named is read as it is."""
    alarms: tuple[str, ...] = ()
    """The circuit outputs that tell whether a row's values left their polynomials' intervals."""
    values_per_key: int | None = None
    """How many rounded values a key may decrypt for others to see. None if they are not rounded."""

    @property
    def values_per_row(self) -> int:
        return sum(len(coding.step) for coding in self.codings.values())

    def decode(self, decrypted: Values) -> Values:
        """The outputs without the alarms. A row that raised one is NaN."""
        values = {
            name: self.codings[name].decode(sent) if name in self.codings else sent
            for name, sent in decrypted.items()
            if name not in self.alarms
        }
        if not self.alarms:
            return values
        levels = np.concatenate([decrypted[name] for name in self.alarms], axis=1)
        is_quiet = (np.abs(levels) <= ALARM_LEVEL).all(axis=1, keepdims=True)
        return {name: np.where(is_quiet, value, np.nan) for name, value in values.items()}
