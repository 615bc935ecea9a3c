"""The tables of hecompile beside its peers. Every side makes the same trips, one after another."""

import sys
from dataclasses import dataclass, replace

from benchmarks.measure import process, publish, ratio
from benchmarks.peers.environments import CONCRETE_ML, DRIVERS, HELAYERS, ORION, SEAL, TENSEAL, Peer


@dataclass(frozen=True)
class Contest:
    model: str
    rows: int
    runs: int
    peers: tuple[Peer, ...]
    threads: int = 1
    backends: tuple[str, ...] = ("ckks",)
    """Ours. The peers' times are compared with the first."""


CONTESTS = (
    Contest("lola", 4096, 3, (SEAL,)),
    Contest("mlp_square", 4096, 3, (SEAL,)),
    Contest("lola", 1, 15, (ORION, HELAYERS)),
    Contest("mlp_square", 1, 15, (ORION, HELAYERS)),
    Contest("trees", 1, 3, (CONCRETE_ML,), threads=2, backends=("ckks", "tfhe")),
)
SLOW_CONTESTS = (
    Contest("lola", 256, 3, (HELAYERS,)),
    Contest("lola", 1, 3, (TENSEAL,)),
    Contest("mlp_square", 1, 3, (TENSEAL,)),
    Contest("mlp_relu", 1, 3, (CONCRETE_ML,), threads=2, backends=("ckks", "tfhe")),
)


def drive(python, driver, contest, *options):
    sizes = ("--batch-size", contest.rows, "--runs", contest.runs, "--threads", contest.threads)
    threads = {"OMP_NUM_THREADS": str(contest.threads)}
    return process(python, driver, contest.model, *sizes, *options, **threads).result


def ours(contest, backend):
    return drive(sys.executable, DRIVERS / "run_hecompile.py", contest, "--backend", backend)


def table_rows(contest):
    # A machine compiles hecompile's kernels once, so a server's first request does not count that.
    ours(replace(contest, runs=1), contest.backends[0])
    results = {f"hecompile, {name.upper()}": ours(contest, name) for name in contest.backends}
    first = next(iter(results.values()))
    for peer in contest.peers:
        result = drive(peer.python(), peer.driver, contest)
        results[f"{peer.title} {result['version']}"] = result
    for library, result in results.items():
        times = {"run": "run", "first run": "first_run", "whole trip": "trip"}
        ratios = (ratio(result[key], first[key]) for key in times.values())
        yield {
            "model": contest.model,
            "rows": contest.rows,
            "threads": contest.threads,
            "trips": contest.runs,
            "library": library,
            **{heading: result[key] for heading, key in times.items()},
            "times ours": "" if result is first else " / ".join(ratios),
            "error": f"{result['error']:.1e}",
            "same prediction": f"{result['agreement']:.2%}",
            "request MB": result["request_bytes"] / 1e6,
            "keys MB": result["key_bytes"] / 1e6,
        }


def compare(section, contests):
    for contest in contests:
        for peer in contest.peers:
            peer.python()
    table = []
    for contest in contests:
        for row in table_rows(contest):
            print(row, flush=True)
            table.append(row)
    publish(section, table)


def run(_):
    compare("peers", CONTESTS)


def run_slow(_):
    compare("slow-peers", SLOW_CONTESTS)
