"""hecompile on the peers' work: calibrated, as a classifier, at the default tolerance."""

import runpy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import ROOT, Array, batches, clear_scores, make_trips, mnist, parse_arguments, report

import hecompile


def trees(folder: Path) -> tuple[Path, Array, Array]:
    """The model of examples/tabular, its training rows and its test rows."""
    runpy.run_path(str(ROOT / "examples/tabular/train.py"))["main"](folder)
    tables = (folder / name for name in ("train.csv", "patients.csv"))
    rows = (np.loadtxt(table, np.float32, delimiter=",", skiprows=1) for table in tables)
    return folder / "trees.onnx", *rows


def main() -> None:
    args = parse_arguments(__doc__, max_batch_size=4096)
    with TemporaryDirectory() as folder:
        is_network = args.model != "trees"
        model, calibration, test = (
            (args.path, mnist("train"), mnist("test")) if is_network else trees(Path(folder))
        )
        rows = batches(args, test)
        expected = clear_scores(model, rows)
        program = hecompile.compile(
            model,
            calibration,
            batch_size=args.batch_size,
            task="classification",
            backend=args.backend,
        )
    client = program.client()
    key = client.evaluation_key
    # Starting a server expands the keys, so it counts toward the first request.
    server = cache(lambda: program.server(key, threads=args.threads))

    def decrypt(response: hecompile.Response) -> Array:
        outputs = client.decrypt(response)
        return outputs if is_network else outputs["probabilities"]

    trips = make_trips(rows, client.encrypt, lambda request: server().run(request), decrypt)
    report("hecompile", trips, expected, trips.request.nbytes, key.nbytes)


if __name__ == "__main__":
    main()
