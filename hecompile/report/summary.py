"""The table that the compiler prints."""

from rich.table import Table
from rich.text import Text

from hecompile.common.text import printable
from hecompile.report.names import clause_lines, facts
from hecompile.runtime.report import Report


def summary(report: Report) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column()
    for label, value in facts(report).items():
        table.add_row(label, Text(printable(value)))
    for label, value in clause_lines(report).items():
        table.add_row(f"  {label}", Text(printable(value)))
    for note in report.notes:
        table.add_row("Note", Text(printable(note)), style="yellow")
    return table
