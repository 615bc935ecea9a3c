"""Models to train, the same descent in the clear, and parties as processes on loopback."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from hecompile.federated.members import Identity
from hecompile.federated.training.losses import Objective


def linear_model(features, outputs, activation=None, seed=0):
    """An untrained Gemm, as PyTorch exports it."""
    random = np.random.default_rng(seed)
    weights = {"w": random.normal(size=(outputs, features)), "b": random.normal(size=outputs)}
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["s" if activation else "y"], transB=1)]
    nodes += [helper.make_node(activation, ["s"], ["y"])] if activation else []
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", features])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", outputs])],
        [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def split(x, y, parties=3):
    return list(zip(np.array_split(x, parties), np.array_split(y, parties), strict=True))


def clear_descent(coordinator, x, y):
    """Nesterov's method in its textbook form, on the pooled rows. The weights are standardized."""
    descent, task = coordinator.descent, coordinator.layout.task
    examples = task.examples(x, y)
    pooled = coordinator.standardization.applied(examples.features, examples.targets)
    objective, link = Objective.of(task.loss, *pooled), descent.sigmoid or (lambda m: m)
    weights = velocity = descent.start
    for k in range(task.settings.steps):
        share = 2 / (k + 2)
        ahead = (1 - share) * weights + share * velocity
        gradient = objective.pulled_back(link(objective.margins(ahead)) - objective.offsets) / len(
            x
        )
        velocity = velocity - descent.rate * (k + 1) / 2 * (gradient + descent.decay * ahead)
        weights = (1 - share) * weights + share * velocity
    return weights


def members_file(folder, names, threshold, tables=""):
    """Also writes each member's NAME.key."""
    lines = [f"threshold = {threshold}", "[members]"]
    for name in names:
        (identity := Identity()).save(folder / f"{name}.key")
        lines.append(f'{name} = "{identity.public.hex()}"')
    (folder / "members.toml").write_text("\n".join([*lines, tables]))
    return "members.toml"


def run_parties(folder, coordinator, members):
    """Run these command lines together, and require that all succeed."""
    with ExitStack() as stack:

        def start(line):
            command = [sys.executable, "-m", "hecompile", *line.split(), "--timeout", "120"]
            process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        first = start(f"{coordinator} --listen 0")
        url = first.stderr.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:"), url
        for process in [*[start(f"{line} --connect {url}") for line in members], first]:
            errors = process.communicate()[1]
            assert process.returncode == 0, errors
