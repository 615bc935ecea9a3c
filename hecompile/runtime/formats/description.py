"""The public facts about a file of any kind."""

import math
from dataclasses import asdict
from typing import Any

from hecompile.common import disk
from hecompile.common.arrays import Bounds
from hecompile.common.disk import PathLike
from hecompile.errors import FileError
from hecompile.runtime.formats import container
from hecompile.runtime.formats.half_file import HalfFile
from hecompile.runtime.formats.key_and_ciphertext_files import (
    CiphertextFile,
    EvaluationKey,
    PublicKey,
    Request,
    Response,
    SecretKey,
)
from hecompile.runtime.formats.program_files import ClientProgram, ProgramFile, ServerProgram
from hecompile.runtime.formats.stored_file import StoredFile, read_header
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.program import server_path

_KINDS: tuple[type[StoredFile], ...] = (
    ClientProgram,
    ServerProgram,
    SecretKey,
    PublicKey,
    EvaluationKey,
    Request,
    Response,
    HalfFile,
)


def describe(path: PathLike) -> dict[str, Any]:
    """JSON about the file, after checking all of it. A program's folder means its server.hec."""
    path = server_path(path)
    reader = container.Reader(disk.mapped(path), str(path))
    header = read_header(reader)
    kind = next((kind for kind in _KINDS if kind.kind == header.kind), None)
    if kind is None:
        raise FileError(f"{path} is of the unknown kind {header.kind!r}; upgrade hecompile")
    file = kind.load(path)
    facts: dict[str, Any] = {
        "kind": header.kind,
        "format_version": reader.version,
        "bytes": file.nbytes,
        "program_id": header.program,
    }
    if header.key:
        facts["key_id"] = header.key
    if header.parameters:
        facts["key_parameters"] = header.parameters
    if isinstance(file, CiphertextFile):
        facts |= {"rows": header.rows, "chunks": header.chunks}
    if isinstance(file, Request):
        facts["inputs"] = list(header.inputs)
    if isinstance(file, ProgramFile):
        facts |= _program_facts(file)
    if isinstance(file, ServerProgram):
        facts["report"] = asdict(file.report)
    return facts


def _program_facts(program: ProgramFile) -> dict[str, Any]:
    interface, ranges = program.contract.interface, program.contract.ranges
    inputs = [_input_facts(spec, ranges[spec.name]) for spec in interface.inputs]
    outputs = [
        {"name": o.name, "shape": list(o.shape), "dtype": o.dtype} for o in interface.outputs
    ]
    limit = program.contract.decoding.values_per_key
    return {
        "backend": program.contract.backend,
        "key_parameters": program.key_parameters,
        "inputs": inputs,
        "outputs": outputs,
        "rows_per_chunk": program.client_scheme.rows_per_chunk,
        **({} if limit is None else {"values_per_key": limit}),
        **program.client_scheme.describe(),
    }


def _input_facts(spec: ModelInput, accepted: Bounds) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": spec.name, "shape": list(spec.shape), "dtype": "text"}
    if not spec.is_text:
        bounds = [_finite(accepted[0].min()), _finite(accepted[1].max())]
        facts |= {"dtype": spec.dtype, "range": bounds}
    if any(categories := [len(vocabulary.words) for vocabulary in spec.vocabularies]):
        facts["categories"] = categories
    if spec.columns:
        facts["columns"] = list(spec.columns)
    return facts


def _finite(bound: float) -> float | None:
    return float(f"{bound:.7g}") if math.isfinite(bound) else None
