"""Time one encrypted row on each back end, and on Concrete ML where that is installed.

    python -m benchmarks.tfhe trees [--peer PYTHON DRIVER]
    python -m benchmarks.tfhe MODEL.onnx CALIBRATION.npz TEST.npz [--peer PYTHON DRIVER]

`trees` is the model of examples/tabular. The .npz files hold images `x` of uint8. DRIVER is a
script that takes the same workload, runs it under PYTHON, and ends with a line of JSON.
"""

import argparse
import json
import runpy
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import hecompile
from benchmarks.measure import timed
from hecompile.frontend import import_model

EXAMPLE = Path(__file__).parents[1] / "examples/tabular/train.py"


def workload(names, folder):
    """The model, its calibration rows and its test rows."""
    if names != ["trees"]:
        model, *files = names
        return model, *(np.load(file)["x"] / np.float32(255) for file in files)
    runpy.run_path(str(EXAMPLE))["main"](folder)
    tables = (folder / name for name in ("train.csv", "patients.csv"))
    rows = (np.loadtxt(table, np.float32, delimiter=",", skiprows=1) for table in tables)
    return folder / "trees.onnx", *rows


def labels(outputs):
    first = next(iter(outputs.values())) if isinstance(outputs, dict) else outputs
    if first.ndim == 1:
        return first
    return np.where(np.isnan(first[:, 0]), -1, first.argmax(axis=1))


def measure(model, calibration, test, backend, runs, threads):
    imported = import_model(model)
    expected = labels(imported.reference({imported.interface.inputs[0].name: test}))
    program, compiling = timed(lambda: hecompile.compile(model, calibration, backend=backend))
    client = program.client()
    key, keygen = timed(lambda: client.evaluation_key)
    server, request = program.server(key, threads=threads), client.encrypt(test[:1])
    responses, seconds = zip(
        *(timed(lambda: server.run(request)) for _ in range(runs)), strict=True
    )
    if labels(client.decrypt(responses[-1])) != expected[0]:
        raise SystemExit("the encrypted prediction differs from the model's")
    return {
        "backend": program.report.backend,
        "server_seconds": min(seconds),
        "first_run_seconds": seconds[0],
        "compile_seconds": compiling,
        "keygen_seconds": keygen,
        "key_bytes": key.nbytes,
        "request_bytes": request.nbytes,
        "lookups": program.report.lookups,
        "kept_simulated": float(np.mean(labels(program.simulate(test)) == expected)),
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("workload", nargs="+")
    parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "DRIVER"))
    parser.add_argument("--backends", nargs="*", default=["auto", "tfhe"])
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = workload(arguments.workload, Path(folder))
        for backend in arguments.backends:
            print(json.dumps(measure(*job, backend, arguments.runs, arguments.threads)), flush=True)
    if arguments.peer:
        command = [*arguments.peer, *arguments.workload, "--runs", str(arguments.runs)]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
        print(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    main()
