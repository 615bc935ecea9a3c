"""ONNX's own node test cases, for every operator in the table, with weights made constants."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from hecompile.errors import Error
from hecompile.frontend import import_model
from hecompile.frontend.onnx.definitions import EXPANDED
from hecompile.frontend.operators.registry import OPERATORS
from tests.support.frontend import assert_close, run

CLAIMED = sorted({name for _, name in OPERATORS} | EXPANDED)
SEVERAL_OPERANDS = re.compile(
    "Add|And|Attention|Concat|Div|Einsum|Equal|Gemm|(Greater|Less).*|MatMul|Max|Mean|Min|Mul|Or"
    "|Sub|Sum|.*GLU|Where|Xor"
)
CLIENT_ONLY = {"Hardmax", "SplitToSequence"}
WEIGHT = 1.0009765625

# The cases that must be refused, by name, with the words that say why.
REFUSED = {
    r"batchnorm_.*training|training_dropout(?!_zero)": "training mode",
    r"cast(like)?_.*_to_(FLOAT[468]|U?INT[24])": "cannot turn",
    r"quantizelinear_(e\dm|float4)": "only for integers",
    r"equal_string|strnorm": "reads text",
    r"identity_(opt|seq)|sequence_insert": "not a tensor of real numbers",
    r"tfidfvectorizer": "only on the text of an input",
    r"maxpool_with_argmax": "indices",
    r"onehot_(negative|out_of_range)": "none of the model's",
    r"scatter.*(add|max|mean|min|mul|duplicate)": "without a reduction",
    r"split_to_sequence_2": "is a sequence",
}
LEFT_OUT = re.compile(
    # onnxruntime gives other values than ONNX expects, and ours are onnxruntime's.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # Not rounded, on purpose; test_exports.py covers it.
    "|test_dynamicquantizelinear"
    # About NaN and infinity, which no encrypted value is.
    "|test_logsoftmax_tied_maxima|test_mod_float_edge_cases|.*qk_matmul_bias_.d_mask_causal"
    # One bit from the pole, which sending the input's logarithm rounds away.
    "|test_log1p_near_negative_one_float64"
    "|.*_expanded"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    by_operator = defaultdict(list)
    for case in collected:
        node, *others = case.model.graph.node
        inputs, outputs = data(case)
        empty = any(isinstance(x, np.ndarray) and not x.size for x in (*inputs[:1], *outputs))
        if not (others or empty or LEFT_OUT.match(case.name)):
            by_operator[node.op_type].append(case)
    return by_operator


def data(case):
    def plain(x):
        x = to_array(x) if isinstance(x, onnx.TensorProto) else x
        return np.asarray(x) if isinstance(x, np.generic) else x

    inputs, outputs = ([plain(x) for x in values] for values in case.data_sets[0])
    is_even = isinstance(outputs[0], list) and len({np.shape(x) for x in outputs[0]}) == 1
    return inputs, [np.stack(outputs[0])] if is_even else outputs


def finite(value):
    """No encrypted value is NaN or infinite, so those elements are left out."""
    if not isinstance(value, np.ndarray) or "float" not in value.dtype.name:
        return np.True_
    return np.isfinite(value.astype(np.float64))


def check(case, encrypted, inside):
    """`inside` puts a weight after each output, so that the server must compute it."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    inputs, expected = data(case)
    for declared, value in list(zip(graph.input, inputs, strict=True))[encrypted:]:
        graph.initializer.append(from_array(value, declared.name))
    if inside:
        graph.initializer.append(from_array(np.array(WEIGHT), "weight"))
        model.opset_import.extend([onnx.helper.make_opsetid("", 18)] * bool(graph.node[0].domain))
        for output in graph.output:
            wide, weighted = output.name + " wide", output.name + " weighted"
            graph.node.append(make_node("Cast", [output.name], [wide], to=onnx.TensorProto.DOUBLE))
            graph.node.append(make_node("Mul", [wide, "weight"], [weighted]))
            output.name = weighted

    imported = import_model(model)
    comparable = np.True_
    elementwise = [x.shape for x in expected] == [inputs[0].shape]
    if elementwise and not (finite(inputs[0]).all() and finite(expected[0]).all()):
        comparable = finite(inputs[0]) & finite(expected[0])
        inputs[0] = np.where(comparable, inputs[0], np.ones_like(inputs[0]))
    rows = {}
    for spec, value in zip(imported.interface.inputs, inputs, strict=False):
        axis = imported.reference.batching.axes[spec.name]
        rows[spec.name] = value[None] if axis is None else np.moveaxis(value, axis, 0)
    actual = run(imported, rows)
    for spec, value in zip(imported.interface.outputs, expected, strict=True):
        result = actual[spec.name]
        tolerance = {"float16": 4e-3, "bfloat16": 2e-2}.get(value.dtype.name, 1e-4)
        value = value.astype(np.float64) * WEIGHT if inside else value
        wanted, where = (
            imported.reference.by_row(spec, x, len(result))
            for x in (value, np.broadcast_to(comparable, value.shape))
        )
        assert_close(result[where != 0], wanted[where != 0], tolerance)


@pytest.mark.parametrize("name", CLAIMED)
def test_onnx_node_cases(cases, name):
    if not cases[name]:
        pytest.skip("ONNX has no case for this operator alone; other tests cover it")
    for case in cases[name]:
        reasons = [why for names, why in REFUSED.items() if re.match(f"test_({names})", case.name)]
        if reasons:
            with pytest.raises(Error, match=reasons[0]):
                check(case, 1 + (name == "Equal"), inside=False)
            continue
        check(case, 1, inside=False)
        if name not in CLIENT_ONLY:
            check(case, 3 if SEVERAL_OPERANDS.fullmatch(name) else 1, inside=True)
