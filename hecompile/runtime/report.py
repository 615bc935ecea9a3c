"""What a compiled program says about itself. It holds no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True, kw_only=True)
class Report:
    """Sizes and times are for `batch_size` rows on one thread."""

    backend: str
    backend_reason: str
    depth: int
    security_bits: int
    batch_size: int

    task: str
    tolerance: float
    disagreement: float
    """The figure held to the tolerance: `changed_predictions`, or `relative_error`."""
    changed_predictions: float | None
    """The share of rows whose prediction differs from the model's. None for a regression."""
    relative_error: float
    """The RMS error of the scores, as a share of their RMS."""
    measured_rows: int
    """How many rows the figures above rest on. No fit has seen them."""
    calibrated: bool
    """Whether those rows are the user's, not made-up ones."""

    request_bytes: int
    response_bytes: int
    evaluation_key_bytes: int
    estimated_seconds: float
    estimated_memory_bytes: int

    ring_degree: int | None = None
    modulus_bits: int | None = None
    bootstraps: int | None = None
    lookups: int | None = None
    parameters: Mapping[str, Any]
    """Every parameter that the back end chose."""

    model_layers: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    passes: tuple[PassReport, ...]
    notes: tuple[str, ...]
    """What the user should know before trusting the figures."""
