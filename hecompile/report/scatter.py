"""The program's values against the model's, in the columns that come nearest their limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log10

import numpy as np

from hecompile.analysis.accuracy.clauses import Clause
from hecompile.common.arrays import Floats
from hecompile.report.plot import HEIGHT, WIDTH

_MOST_SCATTERS = 4
_MARGIN = 0.06


@dataclass(frozen=True)
class Scatter:
    """Two plots over the model's values. The dots and lines are SVG paths."""

    title: str
    values: str
    diagonal: str
    errors: str
    limits: str
    value_range: tuple[str, str]
    error_range: tuple[str, str]


def scatters(clauses: Sequence[Clause]) -> list[Scatter]:
    """One for each output, the worst first."""
    worst: dict[str, Scatter] = {}
    for clause in sorted(clauses, key=lambda clause: -clause.excesses.max()):
        if clause.pairs is not None and clause.output not in worst and len(worst) < _MOST_SCATTERS:
            worst[clause.output] = _scatter(clause, *clause.pairs)
    return list(worst.values())


def _scatter(clause: Clause, model: Floats, program: Floats) -> Scatter:
    column = int(clause.forecast.argmax())
    subject = clause.subjects[column]
    title = f"{clause.output}[{subject}]" if subject else clause.output
    if clause.kind == "scores":
        title = f"The scores of class {subject}" if subject else "The scores"
        title += f" behind {clause.output}, before any final activation"
    margin = _MARGIN * np.ptp(model) or 1
    low, high = model.min() - margin, model.max() + margin
    errors, limit = np.nan_to_num(program - model), clause.limit * model.std()
    most = 1.3 * max(np.abs(errors).max(), limit) or 1
    across = (model - low) / (high - low)
    heights = (HEIGHT * (1 + side * limit / most) / 2 for side in (-1, 1))
    # Enough digits to tell the ends apart, also far from zero.
    digits = 3 + max(0, ceil(log10(max(-low, high) / (high - low))))
    return Scatter(
        title,
        _dots(across, (model + errors - low) / (high - low)),
        f"M0 {HEIGHT}L{WIDTH} 0",
        _dots(across, (1 + errors / most) / 2),
        "".join(f"M0 {height:.1f}h{WIDTH}" for height in heights),
        (f"{low:.{digits}g}", f"{high:.{digits}g}"),
        (f"{-most:.2g}", f"{most:.2g}"),
    )


def _dots(x: Floats, y: Floats) -> str:
    points = zip(x * WIDTH, (1 - np.clip(y, 0, 1)) * HEIGHT, strict=True)
    return "".join(f"M{across:.1f} {down:.1f}h0" for across, down in points)
