"""The table that `hecompile check` prints."""

from itertools import groupby

from rich.console import Group
from rich.table import Table
from rich.text import Text

from hecompile.common.text import printable
from hecompile.runtime.report import Check, ClauseReport

_MOST_SUBJECTS = 12
_WHAT = {
    "predictions": "predictions changed",
    "best": "best k changed",
    "class": "gained or lost",
    "threshold": "lost at threshold",
    "scores": "scores' RMS error",
    "column": "RMS error",
    "row": "worst row",
    "unanswered": "rows unanswered",
}


def verdict(check: Check) -> Group:
    table = Table("Clause", "Of", box=None, pad_edge=False)
    for name in ("Among", "Measured", "At least", "Limit"):
        table.add_column(name, justify="right", no_wrap=True)
    ordered = sorted(check.clauses, key=lambda c: (c.output, list(_WHAT).index(c.kind)))
    for output, of_output in groupby(ordered, lambda clause: clause.output):
        if output:
            table.add_row(Text(printable(output), "bold"))
        for kind, of_kind in groupby(of_output, lambda clause: clause.kind):
            _add_rows(table, kind, list(of_kind))

    how = f"{'simulated' if check.simulated else 'encrypted'}, on {check.rows:,} rows"
    legend = "Errors are shares of a standard deviation. 'At least' holds with 99% confidence."
    lines = [f"The promise at tolerance {check.tolerance:g} is kept ({how})."]
    if check.broken:
        lines = [
            f"The promise at tolerance {check.tolerance:g} is broken ({how}):",
            *(f"  {clause}" for clause in _worst(list(check.broken), _MOST_SUBJECTS // 2)),
            "If this is the model that was compiled, compile it again with calibration rows like "
            "these.",
        ]
    return Group(table, Text(legend, "dim"), *(Text(printable(line)) for line in lines))


def _add_rows(table: Table, kind: str, clauses: list[ClauseReport]) -> None:
    """Each class or column has a row, if they are few. Of other clauses only the worst has."""
    has_subjects = kind in ("class", "scores", "column", "row")
    shown = _worst(clauses, _MOST_SUBJECTS if has_subjects else 1)
    for clause in shown:
        is_class = kind in ("class", "scores") and clause.subject
        figures = (clause.measured, clause.lower_bound, clause.limit)
        table.add_row(
            "  " * bool(clause.output) + _WHAT[kind],
            Text(printable(f"class {clause.subject}" if is_class else clause.subject)),
            f"{clause.support:,}",
            *(f"{100 * figure:.3g}%" for figure in figures),
            style="bold red" if clause.is_broken else "",
        )
    if has_subjects and len(clauses) > len(shown):
        table.add_row("", f"{len(clauses) - len(shown):,} more, none worse")


def _worst(clauses: list[ClauseReport], most: int) -> list[ClauseReport]:
    """All of them in their own order if they are few, and else those nearest to being broken."""
    if len(clauses) <= most:
        return clauses
    return sorted(clauses, key=lambda c: (-c.lower_bound / c.limit, -c.measured))[:most]
