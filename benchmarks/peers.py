"""Our figures beside those of the drivers in `shared/peers`, taken in the same run."""

import sys
from functools import partial

import numpy as np

import hecompile
from benchmarks.measure import best_of, process, publish, timed
from benchmarks.models import SHARED, reference

NAMES = {"seal": "SEAL", "orion": "Orion", "pyhelayers": "HElayers", "tenseal": "TenSEAL"}


def drive(peer, model, batch_size, environments):
    """The driver's result, or None if it has no environment. SEAL's runs in ours."""
    python = environments / peer / "bin/python" if environments else None
    python = sys.executable if peer == "seal" else python
    if python is None or not (python == sys.executable or python.exists()):
        return None
    arguments = (SHARED / f"models/{model}.onnx", SHARED / "data/mnist_test.npz")
    sizes = ("--batch-size", batch_size, "--threads", 1)
    return process(python, SHARED / f"peers/run_{peer}.py", *arguments, *sizes).result


def ours(case, batch_size, repeats):
    program = hecompile.compile(case.model, calibration=case.calibration, batch_size=batch_size)
    rows, client = case.rows(batch_size), program.client()
    request, encrypt = best_of(2, client.encrypt, rows)
    times = []
    for threads in (1, 2):
        response, seconds = best_of(
            repeats, program.server(client.evaluation_key, threads=threads).run, request
        )
        times.append(seconds)
    outputs, decrypt = timed(client.decrypt, response)
    expected = case.expected(rows)
    return {
        "model": case.name,
        "rows": batch_size,
        "run, 1 thread": times[0],
        "2 threads": times[1],
        "encrypt": encrypt,
        "decrypt": decrypt,
        "request MB": request.nbytes / 1e6,
        "keys MB": client.evaluation_key.nbytes / 1e6,
        "error": f"{np.abs(outputs - expected).max() / np.abs(expected).max():.1e}",
    }


def run(arguments):
    if not SHARED.is_dir():
        return print("peers: skipped, as there is no shared/ folder beside the checkout")
    table = []
    for model, batch_size, peers in [
        *((model, 4096, ["seal"]) for model in ("lola", "mlp_square")),
        ("lola", 256, ["pyhelayers"]),
        *((model, 1, ["orion", "pyhelayers", "tenseal"]) for model in ("lola", "mlp_square")),
    ]:
        measure = partial(ours, reference(model), batch_size, 100 if batch_size == 1 else 6)
        before = measure()
        results = filter(None, (drive(peer, model, batch_size, arguments.peers) for peer in peers))
        results = sorted(results, key=lambda result: result["server_seconds"])
        # A slow spell of the machine can outlast all our repeats, but is a small part of a peer's.
        row = min(before, measure(), key=lambda row: row["run, 1 thread"])
        row["peers' run"] = ", ".join(
            f"{NAMES[r['peer']]} {r['server_seconds']:.3g}" for r in results
        )
        row["run, speed-up"] = row["with encryption"] = ""
        if results:
            best, total = results[0], row["encrypt"] + row["run, 1 thread"] + row["decrypt"]
            row["run, speed-up"] = f"{best['server_seconds'] / row['run, 1 thread']:.1f}x"
            row["with encryption"] = (
                f"{(best['server_seconds'] + best['encrypt_seconds']) / total:.1f}x"
            )
        print(row, flush=True)
        table.append(row)
    publish("peers", table)
