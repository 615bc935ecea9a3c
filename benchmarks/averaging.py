"""Encrypted federated averaging: beside OpenFHE, and as members and parameters grow.

python -m benchmarks.averaging MEMBERS THRESHOLD PARAMETERS DEFENCE    # one round, as JSON
"""

import json
import sys
import time
from collections import Counter
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks.measure import process, publish
from benchmarks.peers.environments import Peer

OPENFHE = Peer("openfhe", "OpenFHE", python_version="3.10")
MILLION, REPEATS = 1_000_000, 3


def one_round(members, threshold, parameters, defence):
    """Processor seconds, of a process that plays every party."""
    from hecompile import federated
    from hecompile.federated.averaging.member import Member

    updates = np.random.default_rng(0).normal(0, 0.01, (members, parameters))
    federated.average(updates[:3, :5000])  # Loads the kernels, as OpenFHE's imports are left out.
    seconds, answer = Counter(), Member.answer

    def clocked(member, message):
        start, reply = time.process_time(), answer(member, message)
        seconds[member.name] += time.process_time() - start
        return reply

    with patch.object(Member, "answer", clocked):
        start = time.process_time()
        result = federated.average(updates, threshold, defence=defence)
        total = time.process_time() - start
    return {
        "all": total,
        "member": max(seconds.values()),
        "coordinator": total - seconds.total(),
        "upload_bytes": result.upload_bytes,
        "error": float(np.abs(result.mean - updates.mean(axis=0)).max()),
    }


def _ours(*job):
    return process(sys.executable, "-m", "benchmarks.averaging", *job).result


def _openfhe():
    found = process(OPENFHE.python(), OPENFHE.driver, "average", OMP_NUM_THREADS="1").result
    member = found["public_key_all"][1] / 10 + found["encrypt_each"][1]
    member += found["decryption_share_each"][1]
    coordinator = found["aggregate"][1] + found["combine"][1]
    return found | {"all": 10 * member + coordinator, "member": member, "coordinator": coordinator}


def _row(runs):
    def middle(name):
        return median(run[name] for run in runs)

    return {
        "all parties, s": middle("all"),
        "busiest member, s": middle("member"),
        "coordinator, s": middle("coordinator"),
        "upload, MB": middle("upload_bytes") / 1e6,
        "largest error": f"{middle('error'):.0e}",
    }


def run(arguments):
    systems = {
        "OpenFHE, 10 of 10": _openfhe,
        "hecompile, 7 of 10": lambda: _ours(10, 7, MILLION, "none"),
        "hecompile, 7 of 10, screened": lambda: _ours(10, 7, MILLION, "norm"),
    }
    rows = [{"": name} | _row([job() for _ in range(REPEATS)]) for name, job in systems.items()]
    publish("averaging", rows)


def growth(arguments):
    """Takes about 8 GB of memory."""
    rows = [
        {"members": f"{threshold} of {members}", "parameters": parameters}
        | _row([_ours(members, threshold, parameters, "norm")])
        for members, threshold, parameters in [
            (10, 7, MILLION),
            (10, 7, 10 * MILLION),
            (100, 70, MILLION),
        ]
    ]
    publish("averaging-growth", rows)


if __name__ == "__main__":
    print(json.dumps(one_round(*map(int, sys.argv[1:4]), sys.argv[4])))
