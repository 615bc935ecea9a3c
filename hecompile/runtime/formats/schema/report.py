"""How files hold a program's report."""

from typing import Any, Literal

from hecompile.runtime import report
from hecompile.runtime.formats.schema import Record, stores


@stores(report.LayerReport)
class LayerReport(Record):
    name: str
    kind: str
    origin: tuple[str, ...]
    size: int
    depth: int | None
    estimated_seconds: float


@stores(report.PassReport)
class PassReport(Record):
    name: str
    change: str


@stores(report.ClauseReport)
class ClauseReport(Record):
    kind: Literal[
        "predictions", "class", "best", "threshold", "scores", "column", "row", "unanswered"
    ]
    output: str
    subject: str
    measured: float
    limit: float
    lower_bound: float
    forecast: float
    support: int


@stores(report.Report)
class Report(Record):
    backend: str
    backend_reason: str
    depth: int
    security_bits: int
    batch_size: int
    task: str
    raw_outputs: tuple[str, ...]
    fixed_inputs: dict[str, Any]
    tolerance: float
    disagreement: float
    changed_predictions: float | None
    relative_error: float
    clauses: tuple[ClauseReport, ...]
    is_proven: bool
    values_per_key: int | None
    measured_rows: int
    calibrated: bool
    server_bytes: int
    request_bytes: int
    response_bytes: int
    evaluation_key_bytes: int
    estimated_seconds: float
    estimated_memory_bytes: int
    ring_degree: int | None
    modulus_bits: int | None
    bootstraps: int | None
    lookups: int | None
    rounds: int | None
    traffic_bytes: int | None
    parameters: dict[str, Any]
    model_layers: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    passes: tuple[PassReport, ...]
    notes: tuple[str, ...]
