"""Joint training among three parties: a step beside OpenFHE's, and an epoch of a last layer.

python -m benchmarks.training logistic | last-layer    # one job, as JSON
"""

import json
import sys
import time
from statistics import median

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from benchmarks.averaging import OPENFHE
from benchmarks.measure import process, publish

STEPS = 5


def _breast_cancer():
    x, _, y, _ = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    return x, y


def _embeddings():
    """Made up, since the time depends only on their shape and spread."""
    random = np.random.default_rng(0)
    y = random.integers(10, size=50_000)
    return np.maximum(0, random.normal(size=(10, 512))[y] + random.normal(size=(len(y), 512))), y


def job(name):
    """Processor seconds of all parties, for the first steps of a training of 40."""
    from hecompile.federated.training.parties import local_coordinator

    x, y = _breast_cancer() if name == "logistic" else _embeddings()
    classes = np.unique(y)
    untrained = LogisticRegression().fit(np.zeros((len(classes), x.shape[1])), classes)
    parties = list(zip(np.array_split(x, 3), np.array_split(y, 3), strict=True))
    start = time.process_time()
    coordinator, _ = local_coordinator(to_onnx(untrained, np.float32(x[:1])), parties, 2)
    marks = [time.process_time()]
    for number in range(STEPS if name == "logistic" else 1):
        coordinator.step(number)
        marks.append(time.process_time())
    return {"keys and statistics, s": marks[0] - start, "step, s": median(np.diff(marks))}


def _openfhe():
    arguments = ("logistic", "--parties", 3, "--steps", STEPS)
    found = process(OPENFHE.python(), OPENFHE.driver, *arguments, OMP_NUM_THREADS="1").result
    keys = ("public_key_all", "relinearization_key_all", "rotation_keys_all")
    return {
        "keys and statistics, s": sum(found[name][1] for name in keys),
        "step, s": found["gradient_step"][1] + found["refresh_all"][1],
    }


def run(arguments):
    def ours(name):
        return process(sys.executable, "-m", "benchmarks.training", name).result

    rows = {
        "OpenFHE, logistic, 426 rows by 30": _openfhe(),
        "hecompile, logistic, 426 rows by 30": ours("logistic"),
        "hecompile, 512 by 10, 50,000 rows": ours("last-layer"),
    }
    publish("training", [{"": name} | row for name, row in rows.items()])


if __name__ == "__main__":
    print(json.dumps(job(sys.argv[1])))
