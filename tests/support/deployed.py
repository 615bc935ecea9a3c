"""Small compiled programs for the tests of files, commands, HTTP and the cluster."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime

import hecompile
from hecompile.runtime.formats.program_files import ServerProgram
from tests.support.frontend import model

COMMAND = [sys.executable, "-m", "hecompile"]
WIDTH = 6


@cache
def square_network():
    text = "(float[n,6] x) => (float[n,3] y) { h = Gemm(x, a, b) s = Mul(h, h) y = MatMul(s, c) }"
    return model(text, a=(WIDTH, 8), b=(8,), c=(8, 3))


@cache
def program(batch_size=4, **options):
    return hecompile.compile(
        square_network(), input_range=(-1, 1), batch_size=batch_size, **options
    )


@cache
def two_owners():
    text = (
        "(float[n,2] age, float[n,2] pay) => (float[n,2] y) { s = Add(age, pay) y = Mul(s, pay) }"
    )
    return hecompile.compile(model(text), input_range=(-1, 1), batch_size=4, task="regression")


def rows(count, width=WIDTH, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, width)).astype(np.float32)


def chunks_of_rows(chunks):
    """Rows that fill all but the last of that many chunks of `program()`."""
    return rows((chunks - 1) * program().server_program.client_scheme.rows_per_chunk + 1)


@cache
def _session():
    return onnxruntime.InferenceSession(square_network().SerializeToString())


def assert_right(outputs, inputs):
    (expected,) = _session().run(None, {"x": inputs})
    assert outputs.shape == expected.shape
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=0.02)


@cache
def version(shift, security=128):
    """Another version of `program()`, which adds `shift` to its answers.

    At the same level of security, it has the same parameters.
    """
    source = program() if security == 128 else program(security=security)
    decoding = source.server_program.contract.decoding
    codings = {n: replace(c, offset=c.offset + shift) for n, c in decoding.codings.items()}
    return rebuilt(source, decoding=replace(decoding, codings=codings))


def id_of(source):
    return source.server_program.header.program


def rebuilt(source, **changes):
    """The same circuit, under a contract with these fields changed."""
    file = source.server_program
    built = ServerProgram.build(replace(file.contract, **changes), file._record(2), file._record(4))
    return hecompile.Program(built.with_report(source.report))


def unguarded(source):
    """The same circuit with no range check, so that rows can diverge under real encryption."""
    anything = (np.array([-np.inf]), np.array([np.inf]))
    return rebuilt(source, ranges=dict.fromkeys(source.server_program.contract.ranges, anything))
