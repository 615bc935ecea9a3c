"""Time two square networks on a GPU, for one image and for thousands.

    python benchmarks/gpu.py [--device cuda|cpu] [--threads N] [--repeats N] [--cases NAME ...]

"With transfers" is a warm `server.run`. "Evaluation alone" runs from a packed request in the
card's memory to a packed response there, so it still includes unpacking and seed expansion.
Weights and images are random, and every answer is checked against onnxruntime.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import hecompile
from hecompile.common.resources import available_cores
from hecompile.crypto.ring.cuda.detect import find_cuda

WARM_UPS = 3  # the third run of a small request records its graph


def square_network(shape, filters, sizes):
    """Dense layers of these sizes, after a 5x5 convolution of stride 2 if there are `filters`."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add(operator, *operands, **attributes):
        names = [nodes[-1].output[0] if nodes else "x"] * (2 if operator == "Mul" else 1)
        for operand in operands:
            names.append(f"w{len(weights)}")
            weights.append(numpy_helper.from_array(operand.astype(np.float32), names[-1]))
        nodes.append(helper.make_node(operator, names, [f"v{len(nodes)}"], **attributes))

    def layer(outputs, *inputs):
        spread = np.prod(inputs) ** -0.5
        return rng.normal(0, spread, (outputs, *inputs)), rng.normal(0, 0.1, outputs)

    if filters:
        add("Conv", *layer(filters, 1, 5, 5), strides=[2, 2], pads=[1] * 4)
        add("Flatten")
    for inputs, outputs in pairwise(sizes):
        if nodes:
            add("Mul")
        add("Gemm", *layer(outputs, inputs), transB=1)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *shape])
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["rows", sizes[-1]])
    graph = helper.make_graph(nodes, "square", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


LOLA, DENSE = ((1, 28, 28), 5, (845, 100, 10)), ((484,), 0, (484, 128, 10))
CASES = {
    "lola-4096": (LOLA, 4096),
    "lola-1": (LOLA, 1),
    "dense-10000": (DENSE, 10_000),
    "dense-1": (DENSE, 1),
}


def milliseconds(function, repeats):
    times = []
    for _ in range(WARM_UPS + repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UPS:])


def measure(network, rows, options):
    """Milliseconds with transfers and without, and the request's size."""
    model = square_network(*network)
    images = np.random.default_rng(1).random((max(rows, 1000), *network[0]), np.float32)
    program = hecompile.compile(model, images[:1000], batch_size=rows, task="regression")
    client, images = program.client(), images[:rows]
    key, request = client.evaluation_key, client.encrypt(images)

    server = program.server(key, options.device, options.threads)
    whole = milliseconds(partial(server.run, request), options.repeats)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": images})
    error = np.abs(client.decrypt(server.run(request)) - expected).max() / np.abs(expected).max()
    if not error < 5e-3:
        raise SystemExit(f"wrong answers: off by {error:.1e} of the largest output")

    evaluator = program.server_program.server_scheme.evaluator(
        key.arrays, options.device, options.threads
    )
    chunks = [dict(zip(part.header.inputs, part.blocks, strict=True)) for part in request.split()]
    if options.device == "cuda":
        steps = list(map(evaluator.without_transfers, chunks))
    else:
        steps = [partial(evaluator.run, chunk) for chunk in chunks]
    return whole, milliseconds(lambda: [step() for step in steps], options.repeats), request.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    name = "CPU"
    if options.device == "cuda":
        name = find_cuda().runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}, {options.threads} host threads, median of {options.repeats} warm runs\n")
    print("| case | request | with transfers | evaluation alone |\n|---|---|---|---|")
    for case in options.cases:
        whole, alone, size = measure(*CASES[case], options)
        print(f"| {case} | {size / 1e6:.1f} MB | {whole:.2f} ms | {alone:.2f} ms |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except hecompile.Error as error:
        raise SystemExit(str(error)) from error
