"""Small ONNX models from text, and the check that importing one keeps its function."""

import numpy as np
import onnx
import onnx.parser

from hecompile.frontend import import_model
from hecompile.ir.interpreter import evaluate


def model(text, opset=18, ml_opset=3, **weights):
    """From ONNX's text format. A tuple among the weights is the shape of random ones."""
    imports = f'"" : {opset}, "ai.onnx.ml" : {ml_opset}, "local" : 1'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (rng.normal(size=value) / 2).astype(np.float32)
        parsed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return parsed


def run(imported, rows):
    return imported.interface.finish(evaluate(imported.graph, imported.interface.encode(rows)))


def random_rows(imported, count=5):
    rng = np.random.default_rng(1)
    return {
        spec.name: (
            rng.integers(*spec.tokens, (count, *spec.shape), endpoint=True)
            if spec.tokens
            else rng.normal(size=(count, *spec.shape))
        ).astype(spec.dtype)
        for spec in imported.interface.inputs
    }


def assert_close(actual, expected, tolerance=2e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def checked(source, rows=None, tolerance=2e-5, **options):
    """Import a model, and compare its graph and client steps with onnxruntime."""
    imported = import_model(source, **options)
    assert type(imported.reference._session.__self__).__name__ == "InferenceSession"
    if rows is None:
        rows = random_rows(imported)
    elif not isinstance(rows, dict):
        rows = {imported.interface.inputs[0].name: rows}
    actual, expected = run(imported, rows), imported.reference(rows)
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)
    return imported


def kinds(imported):
    """The type of each node after the inputs."""
    names = [type(node).__name__ for node in imported.graph.nodes.values()]
    return [name for name in names if name != "Input"]
