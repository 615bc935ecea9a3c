"""Tree ensembles of production size, one row at a time, on two threads."""

import json
import runpy
import statistics
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import hecompile
from benchmarks.measure import HECOMPILE, ROOT, median_of, process, publish, timed

PAGE = ROOT / "docs/trees.md"
REPEATS, THREADS, TEST_ROWS = 3, 2, 500


def table(rows, classes=2):
    """Made-up rows of 24 heavy-tailed columns, with noisy labels that keep trees growing."""
    from sklearn.datasets import make_classification

    x, y = make_classification(
        rows + TEST_ROWS, 24, n_informative=16, n_classes=classes, flip_y=0.1, random_state=0
    )
    x = np.sinh(x / 2).astype(np.float32)
    return x[:rows], y[:rows], x[rows:]


def write(folder, model, calibration, test):
    import onnx

    onnx.save(model, folder / "model.onnx")
    np.save(folder / "calibration.npy", calibration)
    np.save(folder / "test.npy", test)


def example(folder):
    import onnx

    runpy.run_path(str(ROOT / "examples/tabular/train.py"))["main"](folder)
    tables = (folder / name for name in ("train.csv", "patients.csv"))
    rows = (np.loadtxt(path, np.float32, delimiter=",", skiprows=1) for path in tables)
    write(folder, onnx.load(folder / "trees.onnx"), *rows)


def boosted(library, classes=2):
    def train(folder):
        import onnx
        from onnxmltools import convert_lightgbm, convert_xgboost
        from onnxmltools.convert.common.data_types import FloatTensorType

        x, y, test = table(20_000, classes)
        inputs, module = [("x", FloatTensorType([None, x.shape[1]]))], import_module(library)
        if library == "xgboost":
            learner = module.XGBClassifier(n_estimators=300, max_depth=6, learning_rate=0.05)
            model = convert_xgboost(learner.fit(x, y), initial_types=inputs)
        elif library == "lightgbm":
            learner = module.LGBMClassifier(n_estimators=300, verbose=-1)
            model = convert_lightgbm(learner.fit(x, y), initial_types=inputs)
        else:
            learner = module.CatBoostClassifier(300, depth=6, verbose=0, allow_writing_files=False)
            learner.fit(x, y).save_model(str(folder / "model.onnx"), format="onnx")
            model = onnx.load(folder / "model.onnx")
        write(folder, model, x, test)

    return train


def forest(trees):
    def train(folder):
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestClassifier

        x, y, test = table(3000)
        learner = RandomForestClassifier(trees, random_state=0).fit(x, y)
        write(folder, to_onnx(learner, x[:1]), x, test)

    return train


MODELS = {
    "the example's 50 trees of depth 4": example,
    "XGBoost, 300 of depth 6": boosted("xgboost"),
    "the same, five classes": boosted("xgboost", 5),
    "LightGBM, 300 of 31 leaves": boosted("lightgbm"),
    **({"CatBoost, 300 of depth 6": boosted("catboost")} if find_spec("catboost") else {}),
    "random forest, 10 trees": forest(10),
    "random forest, 100 trees": forest(100),
}


def serve_once(folder):
    """In a process of its own: the seconds to load a key, for a first request, and for others."""
    program = hecompile.load(folder / "program")
    client = program.client()
    key, request = client.evaluation_key, client.encrypt(np.load(folder / "test.npy")[:1])
    server, loading = timed(program.server, key, threads=THREADS)
    _, first = timed(server.run, request)
    print(json.dumps([loading, first, median_of(REPEATS, server.run, request)[1]]))


def largest_error(folder):
    """Of the probabilities that the commands decrypted, against onnxruntime's."""
    from benchmarks.models import scores
    from hecompile.frontend import import_model

    imported = import_model(folder / "model.onnx")
    expected = imported.reference({imported.interface.inputs[0].name: np.load(folder / "row.npy")})
    return float(np.abs(scores(dict(np.load(folder / "outputs.npz"))) - scores(expected)).max())


def measure(name, folder, processes=1):
    def command(line):
        return process(*HECOMPILE, *line.split(), folder=folder)

    np.save(folder / "row.npy", np.load(folder / "test.npy")[:1])
    compiled = command("model.onnx --calibration calibration.npy --memory 4GB -o program")
    command("keygen program/client.hec -o keys")
    command("encrypt program/client.hec row.npy --key keys/secret.key -o request")
    run = (
        f"run program/server.hec request --key keys/evaluation.key --threads {THREADS} -o response"
    )
    seconds = statistics.median(command(run).seconds for _ in range(REPEATS))
    command("decrypt program/client.hec response --key keys/secret.key -o outputs.npz")
    served = [process(sys.executable, "-m", "benchmarks.trees", folder) for _ in range(processes)]
    loading, first, warm = np.median([each.result for each in served], axis=0).tolist()
    return {
        "model": name,
        "compile": compiled.seconds,
        "its peak, MB": compiled.peak_bytes / 1e6,
        "server.hec, MB": (folder / "program/server.hec").stat().st_size / 1e6,
        "key, MB": (folder / "keys/evaluation.key").stat().st_size / 1e6,
        "`run`": seconds,
        "load": loading,
        "first": first,
        "warm": warm,
        "error": largest_error(folder),
    }


def run(_arguments):
    rows = []
    for name, train in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            train(Path(folder))
            rows.append(measure(name, Path(folder), 5 if train is example else 1))
    publish("trees", rows, PAGE)


if __name__ == "__main__":
    serve_once(Path(sys.argv[1]))
