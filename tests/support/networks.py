"""Small ONNX models, for tests of the whole compiler."""

import numpy as np
import onnxruntime

from tests.support.frontend import model


def two_layers(activation="Relu(h)", outputs=3, tail="Identity"):
    text = f"""(float[N, 6] x) => (float[N, {outputs}] y) {{
        h = MatMul(x, w1)  a = {activation}  z = MatMul(a, w2)  y = {tail}(z) }}"""
    return model(text, w1=(6, 10), w2=(10, outputs))


def normal(count, seed=0, width=6):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def reference(source, rows):
    session = onnxruntime.InferenceSession(source.SerializeToString())
    return session.run(None, {"x": rows})[0]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
