"""Every failure that a user can cause. A message names the cause and the way out."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """The base of all of hecompile's errors."""


class OptionError(Error):
    """An option has a value that makes no sense."""


class ModelError(Error):
    """The model cannot be read, or needs something that cannot be computed under encryption."""


class AccuracyError(Error):
    """No program was found that stays within the tolerance."""


class InputError(Error):
    """Rows cannot be read or have the wrong shape, or the program accepts too few of them."""


class FileError(Error):
    """A file is missing, damaged, unwritable, or made for another program or key."""


class ResourceError(Error):
    """The machine lacks the memory, device or optional package that the job needs."""


class ServiceError(Error):
    """A server or a cluster cannot be reached, or refuses the job."""


class DivergenceError(Error):
    """Some rows have no answer: they were not accepted, or diverged. The others are good."""

    def __init__(self, message: str, outputs: Any, rows: Sequence[int]) -> None:
        super().__init__(message)
        self.outputs = outputs
        """What the call would have returned, with NaN in the rows that have no answer."""
        self.rows = list(rows)
        """The numbers of the rows that have no answer, counted from 0."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.outputs, self.rows)
