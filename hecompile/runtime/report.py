"""What a compiled program says about itself. It holds no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PassReport:
    name: str
    change: str


@dataclass(frozen=True)
class LayerReport:
    """A step of the compiled program, and the layers of the model that it stands for."""

    name: str
    kind: str
    origin: tuple[str, ...]
    size: int
    depth: int | None
    """The levels used up so far. None if the back end merged this step into another."""
    estimated_seconds: float


WORDING = {
    "predictions": "{figure} of predictions changed",
    "class": "{figure} of class {subject} gained or lost",
    "best": "{figure} of the best k changed",
    "threshold": "{figure} of {subject} lost at their threshold",
    "scores": "an RMS error of {figure} of the standard deviation in the scores{of_class}",
    "column": "an RMS error of {figure} of the standard deviation in {column}",
    "row": "one row off by {figure} of the standard deviation in {column}",
    "unanswered": "{figure} of rows without an answer",
}
"""How each kind of clause reads in a sentence."""


@dataclass(frozen=True, kw_only=True)
class ClauseReport:
    """One clause of the promise, for one class, column or threshold. All figures are shares."""

    kind: str
    """A key of `WORDING`."""
    output: str
    subject: str
    """The class, column or threshold, if the output has several."""
    measured: float
    limit: float
    lower_bound: float
    """What the figure is at least, on all rows of this kind, with 99% confidence."""
    forecast: float
    """What the figure may come to on other rows."""
    support: int
    """How many rows or predictions the figure rests on."""

    @property
    def is_broken(self) -> bool:
        return self.lower_bound > self.limit

    def __str__(self) -> str:
        text = WORDING[self.kind].format(
            figure=f"{100 * self.measured:.3g}%",
            subject=self.subject,
            of_class=f" of class {self.subject}" if self.subject else "",
            column=f"{self.output}[{self.subject}]" if self.subject else self.output,
        )
        return f"{text} (limit {100 * self.limit:.3g}%)"


@dataclass(frozen=True, kw_only=True)
class Check:
    """A program held to its promise on the user's rows."""

    rows: int
    unanswered_rows: tuple[int, ...]
    """Those that are out of range or diverged, counted from 0. Other clauses leave them out."""
    task: str
    tolerance: float
    simulated: bool
    clauses: tuple[ClauseReport, ...]
    """For every output: each class, each column and each threshold."""

    @property
    def broken(self) -> tuple[ClauseReport, ...]:
        return tuple(clause for clause in self.clauses if clause.is_broken)

    @property
    def passes(self) -> bool:
        return not self.broken


@dataclass(frozen=True, kw_only=True)
class Report:
    """Sizes and times are for `batch_size` rows on one thread."""

    backend: str
    backend_reason: str
    depth: int
    security_bits: int
    batch_size: int

    task: str
    """Either "classification", "regression", or "both" if the outputs are held to both promises."""
    raw_outputs: tuple[str, ...] = ()
    """The outputs whose meaning neither the model nor the user gave."""
    fixed_inputs: Mapping[str, Any] = field(default_factory=dict)
    """The values of the model's inputs that were compiled as constants."""
    tolerance: float
    disagreement: float
    """The figure held to the tolerance: `changed_predictions`, `relative_error`, or the larger."""
    changed_predictions: float | None
    """The share of predictions that differ from the model's. None for a regression."""
    relative_error: float
    """The RMS error of the worst column or class, as a share of its standard deviation."""
    clauses: tuple[ClauseReport, ...] = ()
    """Of each kind, the one nearest its limit. A program of format version 1 has none."""
    is_proven: bool = False
    """Whether no accepted row can diverge."""
    values_per_key: int | None = None
    """How many decrypted values may be shown to the server's owner before keys are renewed."""
    measured_rows: int
    """How many rows the figures above rest on. No fit has seen them."""
    calibrated: bool
    """Whether those rows are the user's, not made-up ones."""

    server_bytes: int = 0
    """The size of server.hec. A file cannot hold its own size, so it is measured on loading."""
    request_bytes: int
    response_bytes: int
    evaluation_key_bytes: int
    estimated_seconds: float
    estimated_memory_bytes: int

    ring_degree: int | None = None
    modulus_bits: int | None = None
    bootstraps: int | None = None
    lookups: int | None = None
    rounds: int | None = None
    """A hybrid program's round trips for one chunk."""
    traffic_bytes: int | None = None
    """What it sends both ways for one chunk of `batch_size` rows, once a session is open."""
    parameters: Mapping[str, Any]
    """Every parameter that the back end chose."""

    model_layers: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    passes: tuple[PassReport, ...]
    notes: tuple[str, ...]
    """What the user should know before trusting the figures."""
