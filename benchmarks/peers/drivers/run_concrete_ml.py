"""One row per request on Zama's Concrete ML, quantized to 6 bits.

Everything else is its default: exact rounding, a failure probability of 2^-40 for each lookup, and
compressed keys, which the first run expands. It cannot import trees, so it trains its own with the
settings of examples/tabular, and its error is against the same trees in floating point.
"""

import argparse
import atexit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import concrete.compiler
import onnx
import torch
from concrete import fhe
from concrete.ml.onnx.convert import OPSET_VERSION_FOR_ONNX_EXPORT
from concrete.ml.sklearn import XGBClassifier
from concrete.ml.torch.compile import compile_onnx_model
from harness import Array, batches, clear_scores, make_trips, mnist, parse_arguments, report
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

BITS = 6
CALIBRATION_ROWS = 1000


@dataclass(frozen=True)
class Workload:
    circuit: fhe.Circuit
    quantize: Callable[[Array], Array]
    dequantize: Callable[[Array], Array]
    rows: Array
    expected: Array


def trees(args: argparse.Namespace) -> Workload:
    # Trees pass through torch.onnx.export, and need the exporter that torch 2.3 defaulted to.
    torch.onnx.export = partial(torch.onnx.export, dynamo=False)
    train, test, labels, _ = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    model = XGBClassifier(n_estimators=50, max_depth=4, n_bits=BITS, n_jobs=1, random_state=0)
    model, float_model = model.fit_benchmark(train, labels, random_state=0)
    rows = batches(args, test)
    return Workload(
        model.compile(train),
        model.quantize_input,
        lambda scores: model.post_processing(model.dequantize_output(scores)),
        rows,
        float_model.predict_proba(rows[:, 0]),
    )


def network(args: argparse.Namespace) -> Workload:
    # Concrete ML accepts one opset. The checker rejects the new label if an operator differs in it.
    model = onnx.load(args.path)
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            opset.version = OPSET_VERSION_FOR_ONNX_EXPORT
    onnx.checker.check_model(model, full_check=True)
    calibration, images = mnist("train")[:CALIBRATION_ROWS], batches(args, mnist("test"))
    module = compile_onnx_model(model, calibration, n_bits=BITS, rounding_threshold_bits=BITS)
    steps = module.quantize_input, module.dequantize_output
    return Workload(module.fhe_circuit, *steps, images, clear_scores(args.path, images))


def main() -> None:
    # Once a circuit has run, this exit hook replaces any exit status with 0.
    atexit.unregister(concrete.compiler._terminate_df_parallelization)
    args = parse_arguments(__doc__)
    work = trees(args) if args.model == "trees" else network(args)
    circuit = work.circuit
    circuit.keygen()
    keys = circuit.client.evaluation_keys
    key_bytes = len(keys.serialize())
    trips = make_trips(
        work.rows,
        lambda row: circuit.encrypt(work.quantize(row)),
        partial(circuit.server.run, evaluation_keys=keys),
        lambda response: work.dequantize(circuit.decrypt(response)),
    )
    report("concrete-ml", trips, work.expected, len(trips.request.serialize()), key_bytes)


if __name__ == "__main__":
    main()
