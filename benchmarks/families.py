"""Every model family through the command, the API and HTTP, at 1 row, a batch and ten batches."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import hecompile
from benchmarks.measure import HECOMPILE, PAGE, figure, process, publish, serving, timed


def through_api(folder):
    """Runs in a process of its own, with warm kernels and a server that has run once."""
    program, rows = hecompile.load(folder / "program"), np.load(folder / "rows.npy")
    client = program.client()
    key, keygen = timed(lambda: client.evaluation_key)
    server = program.server(key)
    client.decrypt(server.run(client.encrypt(rows[:1])))
    request, encrypt = timed(client.encrypt, rows)
    response, run = timed(server.run, request)
    _, decrypt = timed(client.decrypt, response)
    print(json.dumps([keygen, encrypt, run, decrypt]))


def through_commands(folder):
    client, secret = "program/client.hec", ("--key", "keys/secret.key")
    commands = [
        ("keygen", client, "-o", "keys"),
        ("encrypt", client, "rows.npy", *secret, "-o", "request"),
        ("run", "program/server.hec", "request", "--key", "keys/evaluation.key", "-o", "response"),
        ("decrypt", client, "response", *secret, "-o", "outputs.npz"),
    ]
    return [process(*HECOMPILE, *command, folder=folder) for command in commands]


def through_http(folder, rows):
    with serving(folder / "program/server.hec") as (url, _), hecompile.Connection(url) as server:
        server.predict(rows[:1])
        return timed(server.predict, rows)[1]


def measure(case, count, folder, compiled):
    from benchmarks.models import scores

    rows = case.rows(count)
    np.save(folder / "rows.npy", rows)
    commands = through_commands(folder)
    outputs, expected = scores(dict(np.load(folder / "outputs.npz"))), case.expected(rows)
    api = process(sys.executable, "-m", "benchmarks.families", folder).result
    return {
        "model": case.name,
        "rows": count,
        "start-up": process(*HECOMPILE, "inspect", "program/client.hec", folder=folder).seconds,
        "compile": compiled.seconds,
        "commands": [command.seconds for command in commands],
        "API": api,
        "HTTP": through_http(folder, rows),
        "peak MB": max(command.peak_bytes for command in commands) / 1e6,
        "keys MB": (folder / "keys/evaluation.key").stat().st_size / 1e6,
        "request MB": (folder / "request").stat().st_size / 1e6,
        "error": f"{np.linalg.norm(outputs - expected) / np.linalg.norm(expected):.0e}",
    }


def compile_by_command(case, batch_size, folder):
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    np.save(folder / "calibration.npy", case.calibration)
    options = {"calibration": "calibration.npy", "batch-size": batch_size, **case.options}
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    return process(*HECOMPILE, "model.onnx", "-o", "program", *flags, folder=folder)


def plot(results):
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "hecompile", "font.size": 9}
    picture, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    names = [result["model"] for result in results[::3]]
    ways = {"commands": lambda r: sum(r["commands"][1:]), "HTTP": lambda r: r["HTTP"]}
    ways["API"] = lambda r: sum(r["API"][1:])
    for (way, seconds), colour in zip(ways.items(), ("#c0572b", "#4c9a5f", "#2b62c0"), strict=True):
        for start, label, marker in ((0, "1 row", "o"), (2, "ten batches", "s")):
            times = [1000 * seconds(result) / result["rows"] for result in results[start::3]]
            axes.scatter(
                times,
                names,
                30,
                marker=marker,
                facecolors="none",
                edgecolors=colour,
                label=f"{way}, {label}",
            )
    axes.set(xscale="log", xlabel="milliseconds a row to encrypt, run and decrypt")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    picture.legend(loc="outside upper center", ncols=3, frameon=False)
    picture.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def run(_):
    from benchmarks.models import families

    results = []
    for case in families():
        for count in (1, case.batch_size, 10 * case.batch_size):
            with tempfile.TemporaryDirectory() as name:
                compiled = compile_by_command(case, min(count, case.batch_size), Path(name))
                results.append(measure(case, count, Path(name), compiled))
            print(results[-1], flush=True)
    plot(results)
    for result in results:
        result |= {way: " / ".join(map(figure, result[way])) for way in ("commands", "API")}
    publish("families", results)


if __name__ == "__main__":
    through_api(Path(sys.argv[1]))
