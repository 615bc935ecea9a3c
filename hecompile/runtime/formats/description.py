"""The public facts about a file of any kind."""

import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.errors import FileError
from hecompile.runtime.formats import container
from hecompile.runtime.formats.key_and_ciphertext_files import (
    EvaluationKey,
    Message,
    Parcel,
    PublicKey,
    Request,
    Response,
    SecretKey,
    read_header,
)
from hecompile.runtime.formats.program_files import ClientHalf, Half, ServerHalf
from hecompile.runtime.program import SERVER_FILE

_KINDS: tuple[type[Parcel], ...] = (
    ClientHalf,
    ServerHalf,
    SecretKey,
    PublicKey,
    EvaluationKey,
    Request,
    Response,
)


def describe(path: PathLike) -> dict[str, Any]:
    """JSON about the file, after checking all of it. A program's folder means its server.hec."""
    path = Path(path, SERVER_FILE) if os.path.isdir(path) else path
    header = read_header(container.Reader(disk.mapped(path), str(path)))
    kind = next((kind for kind in _KINDS if kind.kind == header.kind), None)
    if kind is None:
        raise FileError(f"{path} is of the unknown kind {header.kind[:40]!r}; upgrade hecompile")
    parcel = kind.load(path)
    facts: dict[str, Any] = {
        "kind": header.kind,
        "format_version": container.VERSION,
        "bytes": parcel.nbytes,
        "program_id": header.program,
    }
    if header.key:
        facts["key_id"] = header.key
    if isinstance(parcel, Message):
        facts |= {"rows": header.rows, "chunks": header.chunks}
    if isinstance(parcel, Request):
        facts["inputs"] = list(header.inputs)
    if isinstance(parcel, Half):
        facts |= _program_facts(parcel)
    if isinstance(parcel, ServerHalf):
        facts["report"] = asdict(parcel.report)
    return facts


def _program_facts(half: Half) -> dict[str, Any]:
    interface, ranges = half.contract.interface, half.contract.ranges
    inputs = [
        {
            "name": spec.name,
            "shape": list(spec.shape),
            "dtype": spec.dtype,
            "range": [_finite(ranges[spec.name].low.min()), _finite(ranges[spec.name].high.max())],
            **({"columns": list(spec.columns)} if spec.columns else {}),
        }
        for spec in interface.inputs
    ]
    outputs = [
        {"name": o.name, "shape": list(o.shape), "dtype": o.dtype} for o in interface.outputs
    ]
    return {
        "backend": half.contract.backend,
        "inputs": inputs,
        "outputs": outputs,
        "rows_per_chunk": half.client_scheme.rows_per_chunk,
        **half.client_scheme.describe(),
    }


def _finite(bound: float) -> float | None:
    return float(f"{bound:.7g}") if math.isfinite(bound) else None
