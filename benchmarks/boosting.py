"""Two-party boosting in two processes on loopback, beside SecretFlow's SS-XGB.

    python -m benchmarks.boosting ROWS [--link MEGABITS ROUND_TRIP_MS] [--matched] ...

times one case and prints JSON. Each party has 5 of 10 columns, and trees have depth 4.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks.delay import delaying_proxy
from benchmarks.measure import ROOT, process, publish, ratio
from benchmarks.peers.environments import Peer

SECRETFLOW = Peer("secretflow", "SecretFlow", python_version="3.10")
HELD_OUT = 2000
DEPTH, BINS = 4, 16
CASES = [
    {"rows": 20_000},
    {"rows": 20_000, "bins": 256},
    {"rows": 50_000},
    {"rows": 1_000_000, "is_matched": True},
    {"rows": 1_000_000, "is_matched": True, "link": (200, 20), "trees": 1},
]


def _party(index, x, y, settings, is_matched, link, addresses):
    """One process. Tables differ by one id unless `is_matched`, so that every id is blinded."""
    from hecompile import boosting
    from hecompile.common.progress import listening

    ids = np.arange(len(x)).astype(str).astype(object)
    if index and not is_matched:
        ids[0] = "a stranger"
    columns = {"id": ids} | {f"x{5 * index + i}": x[:, i] for i in range(5)}
    train, test = ({k: v[s] for k, v in columns.items()} for s in np.s_[:-HELD_OUT, -HELD_OUT:])
    labels = {} if index else {"y": y[:-HELD_OUT]}
    table = boosting.read_table(train | labels, id="id", label=None if index else "y")
    with ExitStack() as stack:
        if index:
            channel = boosting.connect(addresses.get())
        else:
            listener = stack.enter_context(boosting.Listener(0))
            port = listener.url.rpartition(":")[2]
            port = stack.enter_context(delaying_proxy(port, *link)) if link else port
            addresses.put(f"http://127.0.0.1:{port}")
            channel = listener.accept()
        stack.enter_context(channel)
        marks = []

        def mark(label="Growing trees", *_):
            if label == "Growing trees":
                traffic = channel.sent_bytes + channel.received_bytes
                marks.append([time.perf_counter(), traffic, channel.rounds])

        mark()
        with listening(mark):
            half = boosting.train(table, channel, **settings)
        scores = boosting.score(half, test, channel, receives=not index)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return np.diff(marks, axis=0), peak * (1 if sys.platform == "darwin" else 1024), scores


def measure(rows, trees=2, link=None, is_matched=False, bins=BINS):
    from sklearn.datasets import make_classification
    from sklearn.metrics import roc_auc_score

    x, y = make_classification(rows + HELD_OUT, 10, n_informative=8, random_state=0)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        settings = {"trees": trees, "depth": DEPTH, "bins": bins}
        rest = y, settings, is_matched, link, manager.Queue()
        parties = [pool.submit(_party, i, x[:, 5 * i : 5 * i + 5], *rest) for i in range(2)]
        (spans, peak, scores), (_, other_peak, _) = (party.result() for party in parties)
    seconds, traffic, rounds = spans[-1]  # The last tree also adds the one before to the scores.
    return {
        "setup_seconds": spans[0, 0],
        "seconds_a_tree": seconds,
        "seconds_a_tree_with_setup": spans[:, 0].sum() / trees,
        "bytes_a_tree": int(traffic),
        "rounds_a_tree": int(rounds),
        "peak_bytes": max(peak, other_peak),
        "auc": roc_auc_score(y[-HELD_OUT:], scores.values),
    }


def run(_):
    measure(100)  # compiles the kernels
    found = [measure(**case) for case in CASES]
    peer = process(SECRETFLOW.python(), SECRETFLOW.driver, "ss", "--rows", CASES[0]["rows"])
    report(found, peer.result)


def report(found, peer):
    page = ROOT / "docs/boosting.md"
    table = [
        {
            "rows": case["rows"],
            "bins": case.get("bins", BINS),
            "ids": "the same" if case.get("is_matched") else "to match",
            "link": "{} Mbit/s, {} ms".format(*case["link"]) if "link" in case else "loopback",
            "set-up, s": ours["setup_seconds"],
            "a tree, s": ours["seconds_a_tree"],
            "a tree, MB": ours["bytes_a_tree"] / 1e6,
            "memory a party, GB": ours["peak_bytes"] / 1e9,
        }
        for case, ours in zip(CASES, found, strict=True)
    ]
    publish("boosting", table, page)
    seconds = found[0]["seconds_a_tree_with_setup"], float(peer["seconds_a_tree"])
    table = [
        {
            "system": name,
            "a tree, with set-up, s": spent,
            "time against hecompile's": ratio(spent, seconds[0]),
            "a tree, MB": result["bytes_a_tree"] / 1e6,
            "AUC": f"{result['auc']:.4f}",
        }
        for name, spent, result in zip(
            ("hecompile", "SecretFlow SS-XGB"), seconds, (found[0], peer), strict=True
        )
    ]
    publish("boosting-peer", table, page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--trees", type=int, default=2)
    parser.add_argument("--bins", type=int, default=BINS)
    parser.add_argument("--link", type=float, nargs=2)
    parser.add_argument("--matched", action="store_true", help="both have exactly the same ids")
    given = parser.parse_args()
    print(json.dumps(measure(given.rows, given.trees, given.link, given.matched, given.bins)))
