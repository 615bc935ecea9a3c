"""The hybrid back end beside SPU: two processes, on loopback and through a slow link.

python -m benchmarks.hybrid [mlp] [gru] [--only loopback|slow] [--without-spu]    # prints only
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import hecompile
from benchmarks.delay import delaying_proxy
from benchmarks.measure import ROOT, figure, process, publish, ratio, serving
from benchmarks.peers.environments import Peer

SPU = Peer("spu", "SPU")
PAGE = ROOT / "docs/hybrid.md"
LINKS = {"loopback": (), "slow": (100, 30)}

# Like SPU's, the clock starts after the imports. It covers connecting and all set-up.
_CLIENT = """
import json, sys, time, numpy as np
import hecompile.runtime.http.sockets, hecompile.runtime.schemes.hybrid
from hecompile import Connection
row, times = np.load(sys.argv[2]), [time.perf_counter()]
with Connection(sys.argv[1]) as connection:
    for _ in range(1 + int(sys.argv[3])):
        outputs = connection.predict(row)
        times.append(time.perf_counter())
print(json.dumps({"seconds": np.diff(times).tolist(), "outputs": outputs.tolist()}))
"""


def network(text, **shapes):
    """With random weights of the sizes that SPU's driver draws."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.normal(0, 0.1 if name.startswith("b") else shape[-1] ** -0.5, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weights), name))
    return model


def mlp():
    text = """(float[N, 784] x) => (float[N, 10] y) {
        a = Gemm<transB=1>(x, w1, b1)  r = Relu(a)  c = Gemm<transB=1>(r, w2, b2)  s = Relu(c)
        y = Gemm<transB=1>(s, w3, b3) }"""
    shapes = {"w1": (128, 784), "w2": (128, 128), "w3": (10, 128)}
    return network(text, **shapes, b1=(128,), b2=(128,), b3=(10,)), (784,)


def gru():
    text = """(float[N, 32, 100] x) => (float[N, 1, 128] y) {
        t = Transpose<perm=[1, 0, 2]>(x)
        all, h = GRU<hidden_size=128, linear_before_reset=1>(t, w, r, b)
        y = Transpose<perm=[1, 0, 2]>(h) }"""
    return network(text, w=(1, 384, 100), r=(1, 384, 128), b=(1, 768)), (32, 100)


JOBS = {"mlp": ("784-128-128-10 ReLU", mlp), "gru": ("GRU, 32 steps, 128 wide", gru)}


def asked(program, row, link=(), repeats=5):
    """A new client process against a new server process, and the server's memory afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        program.save(folder := Path(scratch, "program"))
        np.save(folder / "row.npy", row)
        with serving(folder) as (url, server):
            port = int(url.rpartition(":")[2])
            with delaying_proxy(port, *link) if link else nullcontext(port) as near:
                address = f"http://127.0.0.1:{near}"
                client = process(
                    sys.executable, "-c", _CLIENT, address, folder / "row.npy", repeats
                )
            return client, server.memory_info().rss


def rows_for(job, links, with_spu=True):
    title, make = JOBS[job]
    model, shape = make()
    rows = np.random.default_rng(1).normal(size=(501, *shape)).astype(np.float32)
    program = hecompile.compile(model, rows[1:], backend="hybrid")
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": rows[:1]})
    for name in links:
        link = LINKS[name]
        ours = asked(program, rows[:1], link, 1 if link else 5)[0].result
        first, warm = ours["seconds"][0], statistics.median(ours["seconds"][1:])
        row = {
            "model": title,
            "link": "{} Mbit/s, {} ms".format(*link) if link else "loopback",
            "first, s": first,
            "warm, s": warm,
            "MB": program.report.traffic_bytes / 1e6,
            "largest error": float(np.abs(ours["outputs"] - expected).max()),
        }
        if with_spu:
            theirs = process(SPU.python(), SPU.driver, job, *("--link", *link) * bool(link)).result
            for run, seconds in (("first", first), ("warm", warm)):
                slower = theirs[run]["seconds"]
                row[f"SPU {run}, s"] = f"{figure(slower)} ({ratio(slower, seconds)})"
            row |= {"SPU MB": theirs["warm"]["bytes"] / 1e6, "SPU's error": theirs["error"]}
        print(json.dumps(row), flush=True)
        yield row


def run(_):
    publish("hybrid", [row for job in JOBS for row in rows_for(job, LINKS)], PAGE)


def resnet(_):
    """It needs a model that cannot be distributed."""
    from benchmarks.deep import third_party

    case, table = third_party("ace_resnet20_cifar10"), []
    for reveals in (False, True):
        program = hecompile.compile(
            case.model, case.calibration, backend="hybrid", reveal_activations=reveals
        )
        client, server_bytes = asked(program, case.test[:1], repeats=3)
        first, *warm = client.result["seconds"]
        table.append(
            {
                "ResNet-20's activations": "revealed" if reveals else "hidden",
                "first, s": first,
                "warm, s": statistics.median(warm),
                "rounds": program.report.rounds,
                "MB": program.report.traffic_bytes / 1e6,
                "client's peak, GB": client.peak_bytes / 1e9,
                "server afterwards, GB": server_bytes / 1e9,
            }
        )
    publish("hybrid-resnet", table, PAGE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--only", choices=LINKS)
    parser.add_argument("--without-spu", action="store_true")
    arguments = parser.parse_args()
    for chosen in arguments.jobs:
        list(
            rows_for(
                chosen, [arguments.only] if arguments.only else LINKS, not arguments.without_spu
            )
        )
