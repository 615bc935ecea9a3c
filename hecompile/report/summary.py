"""The table that the compiler prints."""

from rich.table import Table
from rich.text import Text

from hecompile.report.names import facts
from hecompile.runtime.report import Report


def summary(report: Report) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    for label, value in facts(report).items():
        table.add_row(label, _text(value))
    for note in report.notes:
        table.add_row("Note", _text(note), style="yellow")
    return table


def _text(value: str) -> Text:
    """Names come from the model, so they must carry neither markup nor escape sequences."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in value))
