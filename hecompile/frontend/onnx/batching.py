"""Where the rows are in a model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx

from hecompile.errors import ModelError
from hecompile.frontend.builder.limits import MAX_TENSOR_ELEMENTS
from hecompile.frontend.onnx.ordering import fed_inputs
from hecompile.runtime.interface.steps import ModelInput

Shape = tuple[int, ...]
_Dims = list[int | str]
_REAL = set(onnx.helper.get_all_tensor_dtypes()) - {
    onnx.TensorProto.COMPLEX64,
    onnx.TensorProto.COMPLEX128,
}
_PROBE_ROWS = 2
"""Enough rows to show whether a model with a dynamic batch axis mixes them."""


@dataclass(frozen=True)
class Batching:
    """One reading of the model's input shapes."""

    rows: int
    """The batch that the model is lowered with."""
    dynamic: bool
    inputs: tuple[ModelInput, ...]
    axes: Mapping[str, int | None]
    """The batch axis of each input, if it has one."""
    dtypes: Mapping[str, np.dtype[Any]]
    """The model's own, which numpy may lack."""
    single: frozenset[str]
    """Inputs that hold one row even in a larger batch."""

    def shape(self, spec: ModelInput) -> Shape:
        if (axis := self.axes[spec.name]) is None:
            return spec.shape
        return (
            *spec.shape[:axis],
            1 if spec.name in self.single else self.rows,
            *spec.shape[axis:],
        )


def readings(graph: onnx.GraphProto, row_shapes: Mapping[str, Shape]) -> Iterator[Batching]:
    """Each way to read the inputs' shapes, the likeliest first.

    A free axis is the batch. Fixed shapes do not say: the first axis may be a batch, or the
    second (as recurrent layers have it), or the whole input may be one row.
    """
    inputs = fed_inputs(graph)
    if not inputs:
        raise ModelError("the model has no input; export it with an example input")
    if len(inputs) == 1 and len(row_shapes) == 1:
        row_shapes = dict(zip([inputs[0].name], row_shapes.values(), strict=True))
    dims = {value.name: _dims(value, row_shapes) for value in inputs}
    kinds = {value.name: value.type.tensor_type.elem_type for value in inputs}
    dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(kind) for name, kind in kinds.items()}

    def reading(axes: Mapping[str, int | None], rows: int, dynamic: bool = False) -> Batching:
        specs = tuple(
            ModelInput(name, _row(name, dims[name], axis, row_shapes), plain(dtypes[name]).name)
            for name, axis in axes.items()
        )
        single = {name for name, axis in axes.items() if axis is None or dims[name][axis] == 1}
        batching = Batching(
            rows, dynamic, specs, axes, dtypes, frozenset(single if rows > 1 else ())
        )
        for spec in specs:
            _check_size(batching, spec)
        return batching

    leading = {name: 0 if sizes[:1] == [1] else None for name, sizes in dims.items()}
    free = {name: _free_axis(sizes, row_shapes.get(name)) for name, sizes in dims.items()}
    if any(axis is not None for axis in free.values()):
        axes = {name: leading[name] if axis is None else axis for name, axis in free.items()}
        yield reading(axes, _PROBE_ROWS, dynamic=True)
        yield reading(axes, 1)  # Some models declare a free batch axis but hold only for one row.
        return
    for axis in (0, 1):
        if all(len(sizes) >= axis + 2 for sizes in dims.values()):
            first, *others = {sizes[axis] for sizes in dims.values()}
            if not others and isinstance(first, int):
                yield reading(dict.fromkeys(dims, axis), first)
    yield reading(leading, 1)


def _check_size(batching: Batching, spec: ModelInput) -> None:
    if prod(shape := batching.shape(spec)) > MAX_TENSOR_ELEMENTS:
        most = MAX_TENSOR_ELEMENTS // (prod(shape) // spec.size)
        advice = "a smaller model" if spec.size > MAX_TENSOR_ELEMENTS else "it with a batch of 1"
        raise ModelError(
            f"input {spec.name!r} has {spec.size:,} values a row, and with its batch axis the "
            f"limit is {most:,}; export {advice}"
        )


def _dims(value: onnx.ValueInfoProto, row_shapes: Mapping[str, Shape]) -> _Dims:
    kind = value.type.tensor_type
    if kind.elem_type not in _REAL:
        raise ModelError(
            f"input {value.name!r} is not a tensor of real numbers or text; turn it into one "
            "before the model, and export the rest"
        )
    if kind.HasField("shape"):
        return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in kind.shape.dim]
    if value.name not in row_shapes:
        raise _unknown_shape(value.name, "no shape")
    return ["", *row_shapes[value.name]]


def _free_axis(dims: _Dims, row: Shape | None) -> int | None:
    free = [axis for axis, size in enumerate(dims) if isinstance(size, str)]
    named = [
        axis for axis in free if dims[axis] in ("N", "B") or "batch" in str(dims[axis]).lower()
    ]
    if not named and dims[:1] == [1] and (len(free) > 1 or (row and not _fits(dims, free, row))):
        return None  # A batch of one, with a free length.
    return next(iter(named + free), None)


def _fits(dims: _Dims, free: Sequence[int], row: Shape) -> bool:
    return prod(size for size in dims if isinstance(size, int)) == prod(row) or not free


def _row(name: str, dims: _Dims, axis: int | None, row_shapes: Mapping[str, Shape]) -> Shape:
    rest = [size for i, size in enumerate(dims) if i != axis]
    shape = tuple(size for size in rest if isinstance(size, int))
    if len(shape) < len(rest):
        given = row_shapes.get(name, ())
        count, remainder = divmod(prod(given), prod(shape))
        if len(given) == len(rest):
            shape = tuple(a if isinstance(a, int) else b for a, b in zip(rest, given, strict=True))
        elif given and len(rest) == len(shape) + 1 and not remainder:
            shape = tuple(size if isinstance(size, int) else count for size in rest)
        else:
            raise _unknown_shape(name, f"the shape {[size or '?' for size in dims]}")
    return shape


def plain(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Types that numpy lacks, such as bfloat16, are held as float32."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(np.float32)


def _unknown_shape(name: str, declared: str) -> ModelError:
    return ModelError(
        f"input {name!r} has {declared}, and only the batch axis can be free; pass calibration "
        "rows, which fix the other sizes, or export the model with fixed ones"
    )
