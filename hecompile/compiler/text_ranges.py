"""The accepted range of a text input, which is how often a word may occur in one document."""

import numpy as np

from hecompile.common.arrays import Arrays, Bounds
from hecompile.runtime.interface.documents import TokenCounts
from hecompile.runtime.interface.steps import Interface, ModelInput

LEAST_COUNT_LIMIT = 32
_MARGIN = 4


def text_range(interface: Interface, spec: ModelInput, calibration: Arrays | None) -> Bounds:
    """Up to a power of two, which tells little about any one calibration document."""
    steps = [
        step
        for step in interface.head
        if isinstance(step, TokenCounts) and step.source == spec.name and not step.is_bounded
    ]
    if not steps:
        return np.zeros(1), np.ones(1)
    rows = calibration[spec.name].reshape(-1, spec.size) if calibration else ()
    counts = (n for s in steps for row in rows for n in s.counts(list(row[s.columns])).values())
    limit = max(LEAST_COUNT_LIMIT, _MARGIN * max(counts, default=0))
    return np.zeros(1), np.array([2.0 ** (limit - 1).bit_length()])
