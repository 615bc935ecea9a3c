"""Convolution and pooling, in any number of dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.frontend.builder.elements import along
from hecompile.frontend.builder.limits import MAX_GRAPH_ELEMENTS, Unsupported, check_size
from hecompile.frontend.builder.pointwise import apply, maximum
from hecompile.frontend.builder.provenance import Dequantized
from hecompile.frontend.builder.tensor import Tensor, Value, encrypted, move
from hecompile.frontend.operators.movement import cropped
from hecompile.frontend.operators.registry import Call, numbers, operator
from hecompile.ir.factors import Convolution, Gather

_LINEAR = "A convolution"
_Pads = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class SlidingKernel:
    """How a kernel slides over the spatial axes."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: _Pads

    @classmethod
    def declared(cls, call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> "SlidingKernel":
        rank = len(sizes)
        pads = call.get("pads") or [0] * 2 * rank
        if call.get("auto_pad") == "VALID":
            pads = [0] * 2 * rank
        strides, dilations = (
            tuple(call.get(name) or [1] * rank) for name in ("strides", "dilations")
        )
        if {len(kernel), len(strides), len(dilations)} != {rank} or min(
            *kernel, *strides, *dilations
        ) < 1:
            raise ValueError("its kernel, strides or dilations do not suit the input")
        return cls(
            tuple(sizes),
            tuple(kernel),
            strides,
            dilations,
            tuple(zip(pads[:rank], pads[rank:], strict=True)),
        )

    @classmethod
    def of(cls, call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> "SlidingKernel":
        window = cls.declared(call, sizes, kernel)
        if not (mode := call.get("auto_pad", "")).startswith("SAME"):
            return window
        totals = (np.array(sizes) - 1) // window.strides * window.strides + window.spans - sizes
        return replace(window, pads=_halves(np.maximum(totals, 0), mode == "SAME_UPPER"))

    @property
    def spans(self) -> NDArray[np.int64]:
        return np.asarray((np.array(self.kernel) - 1) * self.dilations + 1)

    def rounded_up(self) -> "SlidingKernel":
        """With room for a last, partial window, unless that would start in the padding."""
        pads = []
        for size, span, stride, (before, after) in zip(
            self.sizes, self.spans.tolist(), self.strides, self.pads, strict=True
        ):
            steps = -((span - size - before - after) // stride)
            steps -= steps * stride >= size + before
            pads.append((before, max(0, steps * stride + span - size - before)))
        return replace(self, pads=tuple(pads))

    def convolution(self, weight: NDArray[Any], groups: int) -> Convolution:
        shape = (weight.shape[1] * groups, *self.sizes)
        factor = Convolution(
            numbers(weight), shape, self.strides, self.pads, self.dilations, groups
        )
        if min(factor.output_shape) < 1 or min(map(min, self.pads)) < 0:
            raise ValueError("its kernel is larger than its input, or its padding is negative")
        check_size(factor.output_shape)
        check_size((shape[0], *(np.sum(self.pads, axis=1) + self.sizes)))
        check_size((shape[0], *self.kernel, *factor.output_shape[1:]), MAX_GRAPH_ELEMENTS)
        return factor

    def summing(self) -> Convolution:
        """The sum over each window of one channel."""
        check_size(self.kernel)
        return self.convolution(np.ones((1, 1, *self.kernel)), 1)


def _halves(totals: NDArray[np.int64], more_after: bool) -> _Pads:
    halves = [(total // 2, total - total // 2) for total in totals.tolist()]
    return tuple((less, more) if more_after else (more, less) for less, more in halves)


def convolve(
    x: Tensor,
    window: SlidingKernel,
    weight: NDArray[Any],
    groups: int,
    bias: NDArray[Any] | float = 0.0,
    scale: NDArray[Any] | None = None,
) -> Tensor:
    """`scale` has a factor for each output pixel."""
    if x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise ValueError(f"it takes {weight.shape[1] * groups} channels and is given {x.shape[1]}")
    builder = x.builder
    lane = builder.lane(x.ids.reshape(len(x.ids), -1))
    # Several images in one row, such as the frames of a clip, become more groups.
    factor = window.convolution(np.concatenate([weight] * lane.count), groups * lane.count)
    block = (len(weight), *factor.output_shape[1:])
    after = [] if scale is None else [Gather.scale(np.tile(scale.ravel(), len(factor.weight)))]
    offsets = np.broadcast_to(along(numbers(bias), 0, len(block)), (lane.count, *block))
    node = builder.convolution(lane.elements[0], factor, after, offsets)
    return Tensor.of(builder, builder.ids(node, lane, block), x.dtype)


def conv_of(call: Call, x: Tensor, weight: NDArray[Any], bias: NDArray[Any] | float) -> Tensor:
    return convolve(
        x, SlidingKernel.of(call, x.shape[2:], weight.shape[2:]), weight, call.get("group"), bias
    )


@operator("Conv", _LINEAR)
def conv(call: Call) -> Value:
    return conv_of(call, call.tensor(), call.constant(1), call.constant(2, 0.0))


@operator("ConvTranspose", _LINEAR)
def conv_transpose(call: Call) -> Value:
    """The input, spread out by the strides, under the mirrored kernel."""
    x, weight, groups = call.tensor(), call.constant(1), call.get("group")
    window = SlidingKernel.declared(call, x.shape[2:], weight.shape[2:])
    rank, mode = len(window.sizes), call.get("auto_pad")
    spread = (np.array(window.sizes) - 1) * window.strides + 1
    extra = np.array(call.get("output_padding") or [0] * rank)
    wanted = call.get("output_shape")
    if not wanted and mode.startswith("SAME"):
        wanted = list(np.multiply(window.sizes, window.strides))
    crops = window.pads
    if wanted:
        totals = spread + window.spans - 1 + extra - wanted[-rank:]
        crops = _halves(np.maximum(totals, 0), mode == "SAME_UPPER")
        extra = extra - np.minimum(totals, 0)
    margins = window.spans[:, None] - 1 - np.array(crops) + np.outer(extra, [0, 1])
    check_size((*x.shape[:2], *spread))

    def spread_out(ids: Any) -> list[Any]:
        canvas = np.zeros((*ids.shape[:2], *spread), ids.dtype)
        canvas[(..., *(slice(None, None, stride) for stride in window.strides))] = ids
        return [cropped(canvas, np.maximum(-margins, 0))]

    wide = encrypted(move(spread_out, x)[0])
    pads = tuple((a, b) for a, b in np.maximum(margins, 0).tolist())
    mirrored = np.flip(weight, tuple(range(2, weight.ndim)))
    filters = mirrored.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    filters = filters.reshape(-1, *filters.shape[2:])
    sliding = replace(window, sizes=wide.shape[2:], strides=(1,) * rank, pads=pads)
    return convolve(wide, sliding, filters, groups, call.constant(2, 0.0))


def _pooling(call: Call) -> tuple[SlidingKernel, SlidingKernel]:
    """The window as declared, and as `ceil_mode` extends it."""
    sizes = call.tensor().shape[2:]
    window = SlidingKernel.of(call, sizes, call.get("kernel_shape", sizes))
    return window, window.rounded_up() if call.get("ceil_mode") else window


def _pool(x: Tensor, window: SlidingKernel, divisors: NDArray[Any]) -> Tensor:
    check_size((x.shape[1], *window.kernel))
    weight = np.full((x.shape[1], 1, *window.kernel), 1 / divisors.max())
    scale = None if divisors.min() == divisors.max() else divisors.max() / np.maximum(divisors, 1)
    return convolve(x, window, weight, x.shape[1], scale=scale)


@operator("AveragePool GlobalAveragePool", _LINEAR)
def average_pool(call: Call) -> Value:
    declared, window = _pooling(call)
    counted = window
    if call.get("count_include_pad"):
        padding = np.minimum(declared.pads, window.pads)
        sizes = tuple((padding.sum(axis=1) + window.sizes).tolist())
        counted = replace(
            window, sizes=sizes, pads=tuple(map(tuple, (window.pads - padding).tolist()))
        )
    return _pool(call.tensor(), window, (counted.summing().windows[0] >= 0).sum(axis=0))


@operator("GlobalLpPool LpPool", "A convolution between two functions")
def norm_pool(call: Call) -> Value:
    x, p = call.tensor(), float(call.get("p"))
    powers = encrypted(apply("Pow", apply("Abs", x) if p % 2 else x, p))
    return apply("Pow", apply("Relu", _pool(powers, _pooling(call)[1], np.ones(1))), 1 / p)


@operator("GlobalMaxPool MaxPool", "A maximum")
def max_pool(call: Call) -> Value:
    if call.wants(1):
        raise Unsupported("cannot give the indices of its maxima")
    x, summing = call.tensor(), _pooling(call)[1].summing()
    taps = summing.windows[0].T
    if (taps.max(axis=1) < 0).any():
        raise Unsupported("has a window that lies wholly in the padding")
    check_size((*x.shape[:2], taps.size))
    taps = np.where(taps < 0, taps.max(axis=1, keepdims=True), taps)
    taps = taps.reshape(*summing.output_shape[1:], prod(summing.weight.shape))
    grid = x.provenance if isinstance(x.provenance, Dequantized) else None
    return replace(maximum(x.reshape([*x.shape[:2], -1])[..., taps]), provenance=grid)
