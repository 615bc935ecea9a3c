"""Upgrades for the records of `schema/report.py`."""

from typing import Any

from hecompile.common.arrays import Arrays
from hecompile.runtime.formats.migrations import Upgrades

_EARLIER_PROMISE = (
    "An earlier hecompile compiled this program, and held it to one figure for all classes and "
    "columns, with errors as a share of the outputs' RMS. Run `hecompile check` on it, or compile "
    "the model again."
)


def _without_clauses(report: dict[str, Any], arrays: Arrays) -> None:
    """Nothing was proven or measured by clause, and the figures keep their meaning of then."""
    report.update(raw_outputs=[], fixed_inputs={}, clauses=[], is_proven=False, values_per_key=None)
    report.update(server_bytes=0, rounds=None, traffic_bytes=None)
    report["notes"] = [*report["notes"], _EARLIER_PROMISE]


UPGRADES: Upgrades = {2: {"Report": _without_clauses}}
