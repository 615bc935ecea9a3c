"""A party's rows and their labels, from one file."""

from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.errors import InputError
from hecompile.federated.training.task import Task
from hecompile.runtime.interface.columns import folded
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.readers import read_rows
from hecompile.runtime.io.table_layout import survey


def read_examples(path: Path, label: str, task: Task) -> tuple[Arrays, ArrayLike, list[str]]:
    """The model's inputs by name, the `label`, and the headings that were taken in their order."""
    inputs, columns, outputs = list(task.layer.batching.inputs), list[str](), task.weights.shape[1]
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and len(inputs) == 1:
        disk.mapped(path)
        headings = [folded(cell) for cell in survey(path, ()).header if cell.strip()]
        if folded(label) not in headings:
            raise InputError(f"{path} has no column {label!r}; its first line must name them all")
        columns = [heading for heading in headings if heading != folded(label)]
        if len(columns) != inputs[0].size:
            raise InputError(
                f"{path} has {len(columns)} columns beside its label, and the model takes "
                f"{inputs[0].size}; keep only the model's, without ids"
            )
        inputs[0] = replace(inputs[0], columns=tuple(columns))
    is_text = any(isinstance(name, str) for name in task.layer.classes)
    shape = () if task.takes_classes or outputs == 1 else (outputs,)
    rows = read_rows(path, [*inputs, ModelInput(label, shape, "object" if is_text else "float64")])
    for unreadable in rows.unreadable.values():
        raise InputError(unreadable.cause)
    return {spec.name: rows[spec.name] for spec in inputs}, rows[label], columns
