"""Measure a deployment on this machine: HTTP, long inputs and a Dask cluster, all on loopback.

    python -m benchmarks.deployment overhead|clients|rolling|rows|cluster [--model MODEL.onnx]

The model must take MNIST images. Every answer is checked against onnxruntime.
"""

import argparse
import json
import os
import secrets
import signal
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil

import hecompile
from benchmarks.measure import HECOMPILE, median_of, serving, timed
from hecompile.common.progress import listening
from hecompile.frontend import import_model

EXAMPLE = Path(__file__).parents[1] / "examples/cryptonets"


class Bench:
    """A compiled model in a folder, and onnxruntime's answers for the test images."""

    def __init__(self, model, folder, batch_size, **options):
        self.model, self.folder = model, folder
        self.images = np.load(EXAMPLE / "mnist_test.npz")["x"] / np.float32(255)
        calibration = np.load(EXAMPLE / "mnist_train.npz")["x"][:2000] / np.float32(255)
        self.program = hecompile.compile(model, calibration, batch_size=batch_size, **options)
        self.program.save(folder)
        rows = {self.program.interface.inputs[0].name: self.images}
        (self.expected,) = import_model(model).reference(rows).values()

    def error(self, outputs, indices):
        """The largest error, as a share of its column's standard deviation."""
        return (np.abs(outputs - self.expected[indices]) / self.expected.std(axis=0)).max()

    def require_right(self, outputs, indices):
        if not (error := self.error(outputs, indices)) < 25 * self.program.report.tolerance:
            raise SystemExit(f"wrong answers: off by {error:.1e} of a column's deviation")


def seconds(action, *arguments):
    return timed(action, *arguments)[1]


def counters(url):
    import httpx

    metrics = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return [line for line in metrics if line.startswith("hecompile_") and "_total" in line]


def overhead(bench):
    """One row through `server.run` and through HTTP, turn about, on one thread."""
    with (
        serving(bench.folder / "server.hec", "--threads", "1") as (url, _),
        hecompile.Connection(url) as connection,
    ):
        local = bench.program.server(connection.client.evaluation_key, threads=1)
        request = connection.client.encrypt(bench.images[:1])
        bench.require_right(connection.client.decrypt(connection.run(request)), [0])
        pairs = [(seconds(local.run, request), seconds(connection.run, request)) for _ in range(60)]
    direct, remote = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    return {"request_bytes": request.nbytes, "run_ms": direct, "http_ms": remote}


def clients(bench):
    """Eight clients with their own keys send 1,000 rows to a server with room for four."""
    resident = []

    def ask(first):
        with hecompile.Connection(url) as connection:
            for index in range(first, 1000, 8):
                bench.require_right(connection.predict(bench.images[index]), [index])
                resident.append(process.memory_info().rss / 1e6)

    with (
        serving(bench.folder / "server.hec", "--max-queue", "3") as (url, process),
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(ask, range(8)))
        counts = counters(url)
    return {
        "right_answers": len(resident),
        "server_mb_by_fifth": [round(max(part)) for part in np.array_split(resident, 5)],
        "counts": counts,
    }


def retrained(bench, number, **options):
    """The model with its classes rotated, so that no version's answer can pass for another's."""
    model, classes = onnx.load(bench.model), bench.expected.shape[1]
    for tensor in model.graph.initializer:
        if classes in tensor.dims:
            rotated = np.roll(
                onnx.numpy_helper.to_array(tensor), number, list(tensor.dims).index(classes)
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(rotated, tensor.name))
    return Bench(model, bench.folder / str(number), bench.program.report.batch_size, **options)


def rolling(bench):
    """Eight clients send 1,000 rows while the model is replaced three times.

    The second replacement is more precise, so that every client must make new keys.
    """
    second = retrained(bench, 1, parameters_from=bench.program)
    third = retrained(bench, 2, tolerance=0.007)
    fourth = retrained(bench, 3, tolerance=0.007, parameters_from=third.program)
    benches = [bench, second, third, fourth]
    ids = [each.program.server_program.header.program for each in benches]
    os.environ["HECOMPILE_ADMIN_TOKEN"] = secrets.token_hex(16)
    answered, resident, errors = [], [], []

    def ask(first):
        with hecompile.Connection(url, bench.folder / f"keys{first}") as connection:
            for index in range(first, 1000, 8):
                results = connection.predicted(bench.images[index])
                named, outputs = benches[ids.index(results.version)], results.checked()
                named.require_right(outputs, [index])
                if min(benches, key=lambda each: each.error(outputs, [index])) is not named:
                    raise SystemExit(f"the answer for row {index} is another version's")
                errors.append(named.error(outputs, [index]))
                answered.append(ids.index(results.version))
                memory = process.memory_info()  # Mapped files, such as keys, count as shared.
                resident.append((memory.rss - getattr(memory, "shared", 0)) / 1e6)

    with serving(bench.folder / "server.hec") as (url, process), ThreadPoolExecutor(8) as pool:
        asking = [pool.submit(ask, first) for first in range(8)]
        for number, following in enumerate(benches[1:], 1):
            while len(answered) < 250 * number and not all(task.done() for task in asking):
                time.sleep(0.01)
            hecompile.deploy(url, following.folder)
        for task in asking:
            task.result()
        counts = counters(url)
    return {
        "right_answers_by_version": [n for _, n in sorted(Counter(answered).items())],
        "worst_error": float(max(errors)),
        "sets_of_parameters": len({b.program.server_program.key_parameters for b in benches}),
        "key_mb": [round(each.program.report.evaluation_key_bytes / 1e6) for each in benches],
        "private_mb_by_twentieth": [round(max(part)) for part in np.array_split(resident, 20)],
        "counts": counts,
    }


def rows(bench):
    """The three commands on one chunk, five chunks and 100,000 rows."""

    def measured(line):
        started, peak = sum(os.times()[2:4]), 0
        process = psutil.Popen([*HECOMPILE, *line.split()], cwd=bench.folder)
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        if process.returncode:
            raise SystemExit(f"failed: {line}")
        busy = sum(os.times()[2:4]) - started
        return {"cpu_seconds": round(busy, 1), "peak_mb": round(peak / 1e6)}

    measured("keygen client.hec -o keys")
    figures, chunk = {}, bench.program.server_program.client_scheme.rows_per_chunk
    bench.program.predict(bench.images[:1])  # Kernels are compiled now, and not while measuring.
    for count in (chunk, 5 * chunk, 100_000):
        indices = np.arange(count) % len(bench.images)
        np.save(bench.folder / "x.npy", bench.images[indices])
        figures[count] = {
            "encrypt": measured("encrypt client.hec x.npy --key keys/secret.key -o request"),
            "run": measured("run server.hec request --key keys/evaluation.key -o response"),
            "decrypt": measured("decrypt client.hec response --key keys/secret.key -o y.npy"),
            "request_mb": round((bench.folder / "request").stat().st_size / 1e6),
        }
        bench.require_right(np.load(bench.folder / "y.npy"), indices)
    return figures


def cluster(bench):
    """A warm request on one and on two one-thread workers, then with one killed on the way."""
    from distributed import Client, LocalCluster

    client = bench.program.client()
    chunks = int(np.clip(5 / bench.program.report.estimated_seconds, 12, 200))
    indices = np.arange(chunks * bench.program.server_program.client_scheme.rows_per_chunk)
    indices %= len(bench.images)
    request = client.encrypt(bench.images[indices])
    first = next(request.split())
    figures = {"chunks": chunks, "chunk_bytes": first.nbytes}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as dask, Client(dask) as control:
        for workers in (1, 2):
            dask.scale(workers)
            control.wait_for_workers(workers)
            server = bench.program.server(client.evaluation_key, cluster=dask.scheduler_address)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(server.run, [first] * 2 * workers))
            figures[f"seconds_on_{workers}"] = median_of(3, server.run, request)[1]

        victim = min(control.run(os.getpid).values())

        def kill(label, done, total):
            if (label, done) == ("Running", chunks // 3):
                os.kill(victim, signal.SIGKILL)

        with listening(kill):
            response = server.run(request)
        server.close()
    bench.require_right(client.decrypt(response), indices)
    return figures | {"speedup": figures["seconds_on_1"] / figures["seconds_on_2"]}


def main():
    tasks = {task.__name__: task for task in (overhead, clients, rolling, rows, cluster)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--model", type=Path, default=EXAMPLE / "cryptonets.onnx")
    parser.add_argument("--batch-size", type=int, help="4096 for `rows`, and otherwise 1")
    options = parser.parse_args()
    batch_size = options.batch_size or (4096 if options.task == "rows" else 1)
    with tempfile.TemporaryDirectory() as folder:
        figures = tasks[options.task](Bench(options.model, Path(folder), batch_size))
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
