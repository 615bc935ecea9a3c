"""The rows that a compilation rests on: some to fit to, and the others to judge by."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hecompile.analysis.accuracy import Judge
from hecompile.analysis.accuracy.meaning import Answers, read_meaning
from hecompile.analysis.accuracy.promise import attention_mask
from hecompile.common.arrays import Arrays, Bounds, Values
from hecompile.compiler.calibration import Calibration, check_calibration, read_calibration
from hecompile.compiler.input_ranges import accepted_range
from hecompile.compiler.made_up import made_up_rows
from hecompile.compiler.options import Options
from hecompile.frontend import Imported
from hecompile.ir.graph import Graph
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import elements, take
from hecompile.runtime.interface.rows import Range, count

_ELEMENTS, _INPUT_ELEMENTS = 1 << 29, 1 << 25
_FEWEST_ROWS, _MOST_ROWS = 256, 8192
_MADE_UP_ROWS = 2048
HELD_OUT_SHARE = 0.4


@dataclass(frozen=True)
class Sample:
    rows: Arrays
    """Rows of the model's inputs, shuffled."""
    calibrated: bool
    ranges: Mapping[str, Range]
    """What the client will let through."""

    @property
    def held_out(self) -> int:
        """No fit sees this many of the first rows."""
        return max(1, round(HELD_OUT_SHARE * count(self.rows)))

    def for_fitting(self, imported: Imported) -> Values:
        return imported.interface.encode(take(self.rows, slice(self.held_out, None)))

    def judge(self, imported: Imported, options: Options, model: Imported | None = None) -> Judge:
        """`model` has the exact graph, if that of `imported` already strays from it."""
        interface, chosen = imported.interface, take(self.rows, slice(self.held_out))
        task = options.task or declared_task(imported)
        inputs, expected = interface.encode(chosen), imported.reference(chosen)
        judge = Judge.of(imported.graph, interface, inputs, options.tolerance, task, expected)
        if model is not None:
            exact = evaluate(model.graph, model.interface.encode(chosen))
            scores = read_meaning(model.interface, exact, task).read(exact).scores
            judge = replace(judge, model=Answers(expected, scores))
        return replace(judge, mask=attention_mask(chosen))

    def bounds(self, imported: Imported) -> dict[str, Bounds]:
        """The accepted range of each of the graph's inputs."""
        ranges = {}
        for spec in imported.interface.inputs:
            accepted, zeros = self.ranges[spec.name], np.zeros(spec.size)
            ranges[spec.name] = (accepted.low + zeros, accepted.high + zeros)
        return imported.interface.bounds(ranges)


def declared_task(imported: Imported) -> str | None:
    """A regressor of ai.onnx.ml says what it is. A classifier does so by its last steps."""
    ends = [layer.operator for layer in imported.layers]
    is_regressor = any(operator.endswith("Regressor") for operator in ends)
    has_decision = any(layer.on_client for layer in imported.layers if "Regr" not in layer.operator)
    return "regression" if is_regressor and not has_decision else None


def draw_sample(imported: Imported, calibration: Calibration | None, options: Options) -> Sample:
    interface = imported.interface
    given = None if calibration is None else read_calibration(calibration, imported)
    ranges = {
        spec.name: accepted_range(interface, spec, options.input_range, given)
        for spec in interface.inputs
    }
    if not given:
        return made_up_sample(imported, ranges)
    check_calibration(given, imported, ranges)
    chosen = np.random.default_rng(0).permutation(count(given))[: _affordable_rows(imported.graph)]
    return Sample(take(given, chosen), True, ranges)


def made_up_sample(imported: Imported, ranges: Mapping[str, Range]) -> Sample:
    interface, rng = imported.interface, np.random.default_rng(0)
    wanted = min(_affordable_rows(imported.graph), _MADE_UP_ROWS)
    rows = {
        s.name: made_up_rows(interface, s, ranges[s.name], wanted, rng) for s in interface.inputs
    }
    return Sample(rows, False, ranges)


def _affordable_rows(graph: Graph) -> int:
    width = sum(graph.nodes[name].size for name in graph.inputs)
    rows = min(_ELEMENTS // elements(graph), _INPUT_ELEMENTS // width, _MOST_ROWS)
    return max(rows, _FEWEST_ROWS)
