"""How far a program strays from the model, on rows that no fit has seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.ir.graph import Graph
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import require_finite, take
from hecompile.runtime.interface.rows import count

SCORE_SLACK = 10
"""A classifier's scores may have this many times the tolerance as their relative error."""
FAR = 8
"""A row has diverged if an output is this many times the largest of the model's."""

_ROWS_PER_DIVERGENCE = 2000
_STANDARD_ERRORS = 2
_DRIFT = 1.05  # New rows have slightly larger errors than rows that the model was trained on.
_FORECAST_ERRORS, _WIDEST_MARGIN = 1.4, 2.5
_FORECAST_ELEMENTS = 1 << 19
_BLEND, _FEWEST_BLENDS = 0.175, 1200
"""This share makes a ResNet as unsure of its training images as it is of new ones."""


@dataclass(frozen=True)
class Accuracy:
    rows: int
    diverged: int
    changed: float | None
    """The share of changed predictions. None for a regression."""
    error: float
    """The relative RMS error of the scores."""
    forecast: float
    """What `disagreement` may come to on other rows of the same kind."""
    measured_excess: float
    """The worst measured figure, as a multiple of what it may be."""
    excess: float
    """The same, with a margin for other rows."""

    @property
    def passes(self) -> bool:
        return self.excess <= 1

    @property
    def diverges_often(self) -> bool:
        return self.diverged * _ROWS_PER_DIVERGENCE > self.rows

    @property
    def disagreement(self) -> float:
        return self.error if self.changed is None else self.changed

    def __str__(self) -> str:
        text = f"a relative error of {self.error:.2%}"
        if self.changed is not None:
            text = f"{self.changed:.2%} of predictions changed and {text} in the scores"
        text += f" on {self.rows:,} rows"
        if self.diverged:
            text += f", {self.diverged:,} of which diverged"
        if not self.passes and self.measured_excess <= 1:
            text += ", which leaves too little margin for other rows"
        return text


@dataclass(frozen=True)
class Judge:
    graph: Graph
    """The model's exact graph."""
    finish: Callable[[Values], Arrays]
    """From the graph's outputs to the model's."""
    inputs: Values
    """The held-out rows, as the graph takes them."""
    expected: Arrays
    """What onnxruntime makes of them."""
    tolerance: float
    asked_task: str | None = None

    @cached_property
    def task(self) -> str:
        if self.asked_task:
            return self.asked_task
        (name, first), *others = self.expected.items()
        is_one_value = not others and first[0].size == 1 and first.dtype.kind == "f"
        return "regression" if is_one_value and name not in self._midpoints else "classification"

    def test(self, graph: Graph, rows: int | None = None) -> Accuracy:
        return self.measure(evaluate(graph, take(self.inputs, slice(rows))))

    def measure(self, outputs: Values) -> Accuracy:
        """Judge a circuit's outputs for the first rows of `inputs`."""
        rows = count(outputs)
        peaks = {key: np.abs(exact).max() or 1 for key, exact in self._exact.items()}
        sane = np.all([np.abs(outputs[k]).max(axis=1) <= FAR * peaks[k] for k in peaks], axis=0)
        kept, diverged = np.flatnonzero(sane), int(rows - sane.sum())
        classifies = self.task == "classification"
        if not len(kept):
            return Accuracy(rows, rows, 1.0 if classifies else None, *[np.inf] * 4)

        outputs, exact = take(outputs, kept), take(self._exact, kept)
        found, expected = self.finish(outputs), take(self.expected, kept)
        scores = [(found[name], expected[name]) for name in self._scores]
        inner = [(outputs[key], exact[key]) for key in outputs]
        error, error_bound = max(_relative_error(*pair) for pair in scores or inner)
        changed, forecast = None, error_bound
        measured, bounded = error / self.tolerance, error_bound / self.tolerance
        if classifies:
            changes = int(self._changed(found, expected).sum()) + diverged
            changed, forecast = changes / rows, (changes + _STANDARD_ERRORS * changes**0.5) / rows
            if max(_relative_error(*pair) for pair in inner)[0] > self.tolerance / SCORE_SLACK:
                # The fewer changes the tolerance allows on these rows, the less they can show.
                margin = min(1 + _FORECAST_ERRORS / (rows * self.tolerance) ** 0.5, _WIDEST_MARGIN)
                forecast = max(forecast, margin * self._forecast(outputs, exact))
            measured = max(changed / self.tolerance, measured / SCORE_SLACK)
            bounded = max(forecast / self.tolerance, bounded / SCORE_SLACK)
        accuracy = Accuracy(rows, diverged, changed, error, forecast, measured, bounded)
        if accuracy.diverges_often:
            return replace(accuracy, measured_excess=max(measured, 2), excess=max(bounded, 2))
        return accuracy

    @cached_property
    def _exact(self) -> Values:
        outputs = evaluate(self.graph, self.inputs)
        for key, values in outputs.items():
            require_finite(self.graph.nodes[self.graph.outputs[key]], values)
        return outputs

    @cached_property
    def _scores(self) -> list[str]:
        kinds = "f" if self.task == "classification" else "fiub"
        return [name for name, values in self.expected.items() if values.dtype.kind in kinds]

    @cached_property
    def _midpoints(self) -> dict[str, float]:
        """The middle of each single value that the client's last steps keep within bounds."""
        sizes = {key: self.graph.nodes[name].size for key, name in self.graph.outputs.items()}
        far = np.array([[-1e9], [-1e6], [1e6], [1e9]])
        with np.errstate(over="ignore"):
            ends = self.finish({key: far * np.ones(size) for key, size in sizes.items()})
        return {
            name: float(values.mean())
            for name, values in ends.items()
            if values.dtype.kind == "f"
            and values.size == len(far)
            and np.isfinite(values).all()
            and np.allclose(values[[0, 3]], values[[1, 2]], rtol=0, atol=1e-3)
        }

    def _changed(self, found: Arrays, expected: Arrays) -> NDArray[np.bool_]:
        """By the labels if there are any, else by the highest score or a threshold."""
        rows = count(expected)
        pairs = {n: (found[n].reshape(rows, -1), y.reshape(rows, -1)) for n, y in expected.items()}
        changes = [(a != b).any(axis=1) for n, (a, b) in pairs.items() if n not in self._scores]
        if changes:
            # A forest's votes can tie, and rounding then picks the model's own label.
            tops = [np.sort(pairs[name][1], axis=1)[:, -2:] for name in self._scores]
            ties = [np.isclose(top[:, 0], top[:, 1], 1e-6, 0) for top in tops if top.shape[1] > 1]
            return np.asarray(np.any(changes, axis=0) & ~np.any(ties, axis=0))
        for name, (ours, theirs) in pairs.items():
            if theirs.shape[1] > 1:
                # A tie in the model's own scores has several right answers.
                changes.append(theirs[np.arange(rows), ours.argmax(axis=1)] < theirs.max(axis=1))
            elif name in self._midpoints or len(pairs) == 1:
                threshold = self._midpoints.get(name, 0.0)
                changes.append((ours[:, 0] > threshold) != (theirs[:, 0] > threshold))
        return np.asarray(np.any([np.zeros(rows, bool), *changes], axis=0))

    @cached_property
    def _less_certain(self) -> Values:
        """The exact outputs for rows that each have a little of another row mixed in.

        Calibration rows are often training rows, of which a model is surer than of new ones.
        """
        rows = count(self.inputs)
        own = np.arange(max(rows, _FEWEST_BLENDS)) % rows
        other = np.random.default_rng(0).permutation(own)
        mixed = {n: (1 - _BLEND) * x[own] + _BLEND * x[other] for n, x in self.inputs.items()}
        return {
            key: np.where(np.isfinite(values), values, self._exact[key][own])
            for key, values in evaluate(self.graph, mixed).items()
        }

    def _forecast(self, outputs: Values, exact: Values) -> float:
        """The share of predictions that change if each row gets the errors of others of its class.

        Changed predictions are too few to count well. Errors and narrow leads are plentiful.
        """
        pool, rng = self._less_certain, np.random.default_rng(0)
        width = sum(values.shape[1] for values in pool.values())
        repeats = int(np.clip(_FORECAST_ELEMENTS // (width * count(pool)), 1, 256))
        pool = take(pool, np.tile(np.arange(count(pool)), repeats))
        classes, wanted = _classes(exact), _classes(pool)
        order = np.argsort(classes)
        start, end = (np.searchsorted(classes[order], wanted, side) for side in ("left", "right"))
        absent = start == end
        donors = order[rng.integers(start * ~absent, np.where(absent, len(order), end))]
        moved = {key: pool[key] + (outputs[key] - exact[key])[donors] for key in pool}
        return float(self._changed(self.finish(moved), self.finish(pool)).mean())


def _classes(outputs: Values) -> NDArray[Any]:
    scores = next(iter(outputs.values()))
    return np.asarray(scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0, np.int64)


def _relative_error(found: NDArray[Any], expected: NDArray[Any]) -> tuple[float, float]:
    """The relative RMS error, and what it may be on other rows."""
    theirs: Floats = np.asarray(expected, np.float64).reshape(len(expected), -1)
    ours = np.asarray(found, np.float64).reshape(theirs.shape)
    # Where the model itself gives no number, there is nothing to stray from.
    finite = np.isfinite(theirs)
    with np.errstate(all="ignore"):
        squares = np.where(finite, ours - theirs, 0) ** 2
        by_row = squares.mean(axis=1) / (np.mean(np.where(finite, theirs, 0) ** 2) or 1)
        bound = by_row.mean() + _STANDARD_ERRORS * by_row.std() / np.sqrt(len(by_row))
    error, most = np.nan_to_num(
        np.sqrt([by_row.mean(), _DRIFT**2 * bound]), nan=np.inf, posinf=np.inf
    )
    return float(error), float(most)
