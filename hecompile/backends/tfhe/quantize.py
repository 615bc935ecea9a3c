"""The graph as sums and lookups of given widths.

    max(a, b) == b + relu(a - b)         4ab == (a + b)^2 - (a - b)^2

A product of bits is one exact lookup of their sum.
"""

from dataclasses import dataclass
from functools import partial
from typing import assert_never

import numpy as np

from hecompile.analysis.channels import channels_of, numbered
from hecompile.backends.target import Target
from hecompile.backends.tfhe.builder import Builder
from hecompile.backends.tfhe.forms import Form
from hecompile.backends.tfhe.tables import Tabulator, Widths
from hecompile.circuits.tfhe.instructions import Circuit, Entry, Exit
from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.errors import ModelError
from hecompile.ir.factors import Gather
from hecompile.ir.graph import (
    Add,
    Function,
    Graph,
    Input,
    Linear,
    Maximum,
    Multiply,
    Node,
    Polynomial,
)
from hecompile.ir.interpreter import apply, walk
from hecompile.passes.fitting.refit import main_factor, refit

_MOST_OUTPUT_BITS = 18


@dataclass(frozen=True)
class Quantized:
    circuit: Circuit
    widths: Widths
    lookups: dict[str, int]
    depth: dict[str, int]
    """By node: how many lookups it makes, and how many of them in a row."""
    longest_chain: int
    coarse_lookups: int
    """The most that any function had a use for."""


def quantize(graph: Graph, target: Target, widths: Widths) -> Quantized:
    with np.errstate(all="ignore"):
        return _Quantizer(graph, target, widths).result()


class _Quantizer:
    def __init__(self, graph: Graph, target: Target, widths: Widths) -> None:
        self.graph, self.target, self.widths = graph, target, widths
        self.builder = Builder(widths.lookup_bits, widths.weight_bits)
        self.tables = Tabulator(self.builder, widths, target.calibrated)
        self.forms: dict[str, Form] = {}
        self.channels: dict[str, Indices] = {}
        self.exact: dict[str, Floats] = {}
        """What the model itself computes on the sample rows."""
        self.unfinished: dict[str, list[Form]] = {}
        """Products of bits that only other such products read, as their factors."""

    def result(self) -> Quantized:
        graph, lookups, depth = self.graph, {}, {}
        readers = graph.use_counts()
        for node in graph.nodes.values():
            readers.subtract(node.sources if is_bit_product(node) else ())
        for name, value in walk(graph, self.target.samples):
            node, before = graph.nodes[name], self.builder.lookups
            self.exact[name] = value
            self.channels[name] = channels_of(node, *(self.channels[s] for s in node.sources))
            if is_bit_product(node):
                self.unfinished[name] = self._bit_factors(node.sources)
                if readers[name]:
                    self.forms[name] = self._all_of(self.unfinished.pop(name))
            else:
                self.forms[name] = self._form(name, node)
            lookups[name] = self.builder.lookups - before
            earlier = max((self._depth(source) for source in node.sources), default=0)
            depth[name] = self._depth(name) - earlier
        for key, name in graph.outputs.items():
            self._leave(key, self.forms[name], self.exact[name])
        longest = max(map(self._depth, graph.outputs.values()))
        return Quantized(
            self.builder.circuit(), self.widths, lookups, depth, longest, self.tables.most_coarse
        )

    def _depth(self, name: str) -> int:
        return max(form.depth for form in self.unfinished.get(name) or [self.forms[name]])

    def _form(self, name: str, node: Node) -> Form:
        sources = [self.forms[source] for source in node.sources]
        exact, channel = self.exact[name], numbered(self.channels[name])
        match node:
            case Input():
                low, high = (np.broadcast_to(edge, node.size) for edge in self.target.bounds[name])
                if not np.isfinite(high - low).all():
                    raise ModelError("TFHE needs bounded inputs; pass --input-range")
                span = np.where(high > low, high - low, 1e-6 * np.maximum(np.abs(low), 1))
                return self.builder.enter(Entry(name, low.astype(np.float64), span), exact)
            case Linear():
                form = sources[0]
                if self.target.calibrated and form.depth and main_factor(node):
                    node = refit(node, self.exact[node.source], form.samples)
                for factor in node.factors:
                    form = form.mapped(factor.matrix())
                return form + node.bias
            case Add():
                return sources[0] + sources[1]
            case Multiply() if node.left == node.right:
                return self.tables.apply(np.square, sources[0], channel, exact)
            case Multiply():
                return self._product(sources[0], sources[1], channel)
            case Function() | Polynomial():
                return self.tables.apply(partial(apply, node), sources[0], channel, exact)
            case Maximum():
                return self._maximum(sources[0], node.windows, channel)
            case _:
                assert_never(node)

    def _bit_factors(self, sources: tuple[str, ...]) -> list[Form]:
        parts = sorted((self.unfinished.get(s) or [self.forms[s]] for s in sources), key=len)
        while sum(map(len, parts)) > self.builder.cells:
            parts = [[self._all_of(parts[1])], parts[0]]
        return parts[0] + parts[1]

    def _all_of(self, bits: list[Form]) -> Form:
        missing = sum(bits[1:], bits[0]) - len(bits)
        varying = np.sum([np.less(bit.bounds()[0], 1) for bit in bits], axis=0)
        rows = np.flatnonzero(varying > 1)
        # With at most one factor that is not 1, the product is that factor.
        linear: Form = (missing + 1) * (varying <= 1).astype(np.float64)
        if not len(rows):
            return linear
        products = self.builder.all_of(missing[rows] + self.builder.cells)
        return linear + products.mapped(Gather.select(rows, missing.size).weight.T)

    def _product(self, left: Form, right: Form, channel: Indices) -> Form:
        means: Bounds = left.samples.mean(axis=0), right.samples.mean(axis=0)
        spreads = [
            np.subtract(*self.tables.ranges(form, channel)[0][::-1]) for form in (left, right)
        ]
        a_scale, b_scale = (np.where(spread > 0, spread, 1) for spread in spreads)
        a, b = (left - means[0]) * (1 / a_scale), (right - means[1]) * (1 / b_scale)
        both = Form.stacked([a + b, a - b])
        squares = self.tables.apply(np.square, both, np.r_[channel, channel + channel.max() + 1])
        first = np.arange(left.size)
        centred: Form = (squares[first] - squares[first + left.size]) * (a_scale * b_scale / 4)
        return centred + left * means[1] + right * means[0] - means[0] * means[1]

    def _maximum(self, form: Form, windows: Indices, channel: Indices) -> Form:
        """A tournament, in which the winners of a round take the places of the pairs."""
        windows = np.sort(windows)
        windows[:, :-1][windows[:, :-1] == windows[:, 1:]] = -1
        windows = -np.sort(-windows)  # Repeats have become empty places at the end.
        while (windows[:, 1:] >= 0).any():
            rivals, windows = windows[:, 1::2], windows[:, ::2].copy()
            plays = np.nonzero(rivals >= 0)
            pairs = np.c_[windows[plays], rivals[plays]]
            pairs, first, match = np.unique(pairs, return_index=True, return_inverse=True, axis=0)
            left, right = form[pairs[:, 0]], form[pairs[:, 1]]
            gain = self.tables.apply(
                partial(np.maximum, 0.0), left - right, channel[plays[0][first]]
            )
            windows[plays] = form.size + match.ravel()
            form = Form.stacked([form, right + gain])
        return form[windows[:, 0]]

    def _leave(self, name: str, form: Form, exact: Floats) -> None:
        """Steps and offsets are rounded coarsely, since the client learns them."""
        error = np.sqrt(np.nanmean((form.samples - exact) ** 2))
        share = 2.0 ** -(self.widths.weight_bits + 3)
        low, high = form.bounds()
        width = max((high - low).max(), np.abs(high).max() * share, 1e-30)
        wanted = max(error, share * np.nanmax(np.abs(exact)), width / 2**_MOST_OUTPUT_BITS)
        bits = int(np.clip(np.ceil(np.log2(width / wanted)), 4, _MOST_OUTPUT_BITS))
        sixteenth = 2 ** (bits - 4)

        def step_for(bounds: Bounds) -> Floats:
            least = np.maximum((bounds[1] - bounds[0]) / (15 * sixteenth - 1), wanted / 256)
            return np.asarray(2 ** (np.ceil(4 * np.log2(least)) / 4))

        cell = 2.0 ** (bits - self.builder.bits)
        bounds = self.builder.settled_bounds(form, lambda bounds: step_for(bounds) * cell)
        step = step_for(bounds)
        self.builder.leave(
            Exit(name, bits, np.floor(bounds[0] / step / sixteenth) * sixteenth, step), form
        )


def is_bit_product(node: Node) -> bool:
    return isinstance(node, Multiply) and node.of_bits
