"""The weights of a network of squares, for the peers that cannot read ONNX themselves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from harness import Array


@dataclass(frozen=True)
class Layer:
    """A Conv (4-D weight) or a Gemm (weight as [outputs, inputs])."""

    weight: Array
    bias: Array
    stride: int = 1
    pad: int = 0

    def windows(self, images: Array) -> Array:
        """The patches this convolution reads, as [image, position, tap]."""
        margin = (self.pad, self.pad)
        padded = np.pad(images, ((0, 0), (0, 0), margin, margin))
        views = np.lib.stride_tricks.sliding_window_view(padded, self.weight.shape[2:], (2, 3))
        patches = views[:, :, :: self.stride, :: self.stride].transpose(0, 2, 3, 1, 4, 5)
        return patches.reshape(len(images), -1, self.weight[0].size)


def read_layers(path: Path) -> list[Layer]:
    """The affine layers of a network that squares between each one and the next."""
    graph = onnx.load(path).graph
    values = {t.name: onnx.numpy_helper.to_array(t).astype(float) for t in graph.initializer}
    nodes = [n for n in graph.node if n.op_type not in ("Constant", "Flatten", "Reshape")]
    if not all(n.op_type == "Mul" and n.input[0] == n.input[1] for n in nodes[1::2]):
        raise ValueError(f"{path}: expected x*x between affine layers")
    layers = []
    for node in nodes[::2]:
        if node.op_type not in ("Conv", "Gemm"):
            raise ValueError(f"{path}: unsupported operator {node.op_type}")
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        weight, bias = values[node.input[1]], values[node.input[2]]
        if node.op_type == "Gemm" and not options.get("transB"):
            weight = weight.T
        stride, pad = options.get("strides", [1])[0], options.get("pads", [0])[0]
        layers.append(Layer(weight, bias, stride, pad))
    return layers
