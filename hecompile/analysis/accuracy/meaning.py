"""What a model's outputs mean, as read from the last steps that the client computes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from hecompile.common.arrays import Arrays, Floats, Indices, Values
from hecompile.runtime.interface.steps import Interface, ModelOutput
from hecompile.runtime.interface.tail import Apply, Blockwise, Select, TailStep

_ACTIVATIONS = ("Sigmoid", "Softmax", "LogSoftmax")
_COMPARISONS = ("Greater", "GreaterOrEqual")
_RANKINGS = ("Ascending", "Descending")
_CHOICES = ("ArgMax", "ArgMin", "Hardmax", *_RANKINGS)
_MOST_FLAT_LABELS = 64
"""More sigmoids than this in a flat output are the pixels of an image, not separate labels."""


@dataclass(frozen=True)
class Decision:
    """Scores from which a prediction follows, before any final activation."""

    output: str
    source: str
    """The circuit output or client's step that holds the scores."""
    shape: tuple[int, ...]
    class_axis: int
    """The other axes of `shape` are positions, such as pixels or tokens."""
    threshold: float | None = None
    """Each score makes its own prediction by passing this. If None, the best `chosen` win."""
    chosen: int = 1
    sign: int = 1
    is_relative: bool = False
    """Whether only the differences between a position's scores reach the user."""
    is_logit: bool = False
    has_scores: bool = True
    """False if another decision answers for the scores, as it does for probabilities."""

    def scores(self, values: Floats) -> Floats:
        """`[rows, positions, classes]`, in which the highest wins."""
        shaped = np.moveaxis(values.reshape(len(values), *self.shape), 1 + self.class_axis, -1)
        scores = self.sign * shaped.reshape(len(values), -1, shaped.shape[-1]).astype(np.float64)
        return scores - scores.mean(axis=-1, keepdims=True) if self.is_relative else scores


@dataclass(frozen=True)
class Answers:
    """What a model or a program makes of some rows."""

    outputs: Arrays
    scores: tuple[Floats, ...]
    """For each of `Meaning.decisions`."""

    def take(self, rows: slice | Indices) -> "Answers":
        outputs = {name: values[rows] for name, values in self.outputs.items()}
        return Answers(outputs, tuple(scores[rows] for scores in self.scores))


@dataclass(frozen=True)
class Meaning:
    interface: Interface
    quantities: tuple[str, ...]
    labels: tuple[str, ...]
    decisions: tuple[Decision, ...]
    unknown: tuple[str, ...]
    """Raw values that may be quantities or class scores, and are held to both promises."""
    is_named: bool
    """Whether the task was given, and not read from the model."""

    @property
    def task(self) -> str:
        """A single raw value counts as a regression, although its thresholds are kept too."""
        sizes = {spec.name: prod(spec.shape) for spec in self.interface.outputs}
        if not self.quantities:
            return "classification"
        decides = any(d.output not in self.unknown or sizes[d.output] > 1 for d in self.decisions)
        return "both" if decides or self.labels else "regression"

    def read(self, circuit_outputs: Values) -> Answers:
        specs = self.interface.outputs
        taps = [
            ModelOutput(f"\0{number}", decision.source, decision.shape, "float64")
            for number, decision in enumerate(self.decisions)
        ]
        values = replace(self.interface, outputs=(*specs, *taps)).finish(circuit_outputs)
        scores = (d.scores(values[tap.name]) for d, tap in zip(self.decisions, taps, strict=True))
        return Answers({spec.name: values[spec.name] for spec in specs}, tuple(scores))


def read_meaning(interface: Interface, circuit_outputs: Values, task: str | None) -> Meaning:
    """`circuit_outputs` has at least one row, and serves only to size the client's steps."""
    tail = _Tail(interface, circuit_outputs)
    decisions: dict[tuple[str, float | None, int], Decision] = {}
    labels, raw = [], []
    for spec in interface.outputs:
        kind = np.dtype(spec.dtype).kind
        if task == "regression" and kind != "O":
            raw.append(spec)
            continue
        if kind == "f" and not tail.is_decided(spec.source):
            raw.append(spec)
            continue
        found = list(tail.decisions(spec, spec.source))
        if kind != "f" and all(decision.chosen == 1 for decision in found):
            labels.append(spec.name)
        for decision in found:
            key = decision.source, decision.threshold, decision.chosen
            if key not in decisions or decision.is_logit:
                decisions[key] = decision

    # Where a label and probabilities come from the same scores, the latter answer for them.
    logits = {decision.source for decision in decisions.values() if decision.is_logit}
    for key, decision in decisions.items():
        if decision.source in logits and not decision.is_logit:
            decisions[key] = replace(decision, has_scores=False)
    scored = set().union(*(tail.reads(d.source) for d in decisions.values() if d.has_scores))
    if task == "regression":
        names = tuple(spec.name for spec in raw)
        return Meaning(interface, names, tuple(labels), tuple(decisions.values()), (), True)
    raw = [spec for spec in raw if not scored or not tail.reads(spec.source) <= scored]
    unknown = () if task else tuple(spec.name for spec in raw)
    guessed = (_as_scores(spec) for spec in raw)
    return Meaning(
        interface, unknown, tuple(labels), (*decisions.values(), *guessed), unknown, bool(task)
    )


def _class_axis(shape: tuple[int, ...]) -> int:
    """Images have their channels first, unless the last axis is the shorter one."""
    return 0 if len(shape) > 2 and shape[0] <= shape[-1] else len(shape) - 1


def _as_scores(spec: ModelOutput) -> Decision:
    shape = spec.shape or (1,)
    axis = _class_axis(shape)
    if shape[axis] == 1 and prod(shape) == max(shape) <= _MOST_FLAT_LABELS:
        axis = int(np.argmax(shape))
    return Decision(spec.name, spec.source, shape, axis, 0.0 if shape[axis] == 1 else None)


class _Tail:
    """The client's steps after decrypting, walked backwards from an output."""

    def __init__(self, interface: Interface, circuit_outputs: Values) -> None:
        self.steps = {step.name: step for step in interface.tail}
        values = {name: rows[:1] for name, rows in circuit_outputs.items()}
        with np.errstate(all="ignore"):
            for step in interface.tail:
                values[step.name] = step.apply(*(values[name] for name in step.sources))
        self.sizes = {name: row.shape[1] for name, row in values.items()}

    def is_decided(self, name: str) -> bool:
        """Whether a value follows from probabilities or choices alone, and is not rescaled."""
        step = self.steps.get(name)
        if step is None or _rescales(step):
            return False
        return _decides(step) or all(map(self.is_decided, step.sources))

    def decisions(self, spec: ModelOutput, name: str) -> Iterator[Decision]:
        step = self.steps.get(name)
        if step is None:
            return
        earlier = [found for source in step.sources for found in self.decisions(spec, source)]
        if not _decides(step):
            yield from earlier
        elif not self.is_decided(step.sources[0]):
            yield self._decision(spec, step)
        else:
            yield from earlier
            # Votes are whole numbers, which only the decisions before them can move.
            is_repeat = _function(step) == "ArgMax" and any(
                d.is_relative and d.shape[-1] == getattr(step, "width", 0) for d in earlier
            )
            if all(decision.is_logit for decision in earlier) and not is_repeat:
                yield replace(self._decision(spec, step), has_scores=False)

    def reads(self, name: str, columns: Indices | None = None) -> set[tuple[str, int]]:
        """The columns of circuit outputs that some columns of a value depend on."""
        columns = np.arange(self.sizes[name]) if columns is None else columns
        step = self.steps.get(name)
        if step is None:
            return {(name, column) for column in columns.tolist()}
        found: set[tuple[str, int]] = set()
        start = 0
        for source in step.sources:
            wanted = columns if isinstance(step, Apply) else None
            if isinstance(step, Select):
                picked = np.unique(step.indices[columns]) - start
                wanted = picked[(picked >= 0) & (picked < self.sizes[source])]
                start += self.sizes[source]
            found |= self.reads(source, wanted)
        return found

    def _decision(self, spec: ModelOutput, step: TailStep) -> Decision:
        source, function = step.sources[0], _function(step)
        size = self.sizes[source]
        if isinstance(step, Blockwise):
            is_softmax = function in _ACTIVATIONS
            return Decision(
                spec.name,
                source,
                (size // step.width, step.width),
                1,
                chosen=self._kept_ranks(step) if function in _RANKINGS else 1,
                sign=-1 if function in ("ArgMin", "Ascending") else 1,
                is_relative=is_softmax,
                is_logit=is_softmax,
            )
        assert isinstance(step, Apply)
        shape: tuple[int, ...] = (size,) if size <= _MOST_FLAT_LABELS else (size, 1)
        if prod(spec.shape) == size and len(spec.shape) > 1:
            shape = spec.shape
        axis = _class_axis(shape)
        if shape[axis] > _MOST_FLAT_LABELS or (len(shape) == 2 and function in _COMPARISONS):
            shape, axis = (size, 1), 1
        threshold = next((number for number in step.literals if number is not None), 0.0)
        return Decision(spec.name, source, shape, axis, threshold, is_logit=function == "Sigmoid")

    def _kept_ranks(self, ranking: Blockwise) -> int:
        ranks = [
            int((step.indices % ranking.width).max()) + 1
            for step in self.steps.values()
            if isinstance(step, Select) and step.sources == (ranking.name,)
        ]
        return max(ranks, default=ranking.width)


def _function(step: TailStep) -> str:
    return step.function if isinstance(step, Apply | Blockwise) else ""


def _decides(step: TailStep) -> bool:
    function = _function(step)
    is_threshold = function in _COMPARISONS and len(step.sources) == 1
    return is_threshold or function in (*_ACTIVATIONS, *_CHOICES)


def _rescales(step: TailStep) -> bool:
    """Five times a sigmoid is a rating, and no longer a probability."""
    if not isinstance(step, Apply) or step.function not in ("Add", "Sub", "Mul", "Div"):
        return False
    return any(number not in (None, 0, 1, -1) for number in step.literals)
