"""Attributes and opsets that ONNX's own cases leave out, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.frontend import checked, model


def single(node, shape, opset=18, output="float[] y", **weights):
    dims = ",".join(map(str, shape))
    return model(f"(float[{dims}] x) => ({output}) {{ {node} }}", opset, **weights)


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))

    def sizes(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, dilations = sizes(1, 3), sizes(1, 2)
    text = f"kernel_shape={kernel}, strides={sizes(1, 3)}"
    mode = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if mode == "NOTSET":
        pads = [min(pad, k - 1) for pad, k in zip(sizes(0, 2, 2 * rank), kernel * 2, strict=True)]
        text += f", pads={pads}, dilations={dilations}"
    else:
        text = f'kernel_shape={kernel}, strides={[min(k, 2) for k in kernel]}, auto_pad="{mode}"'
    return sizes(5, 7), kernel, text


@settings(max_examples=60)
@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_convolutions(window, groups, transposed):
    sizes, kernel, text = window
    name = "ConvTranspose" if transposed else "Conv"
    node = f"y = {name}<{text}, group={groups}>(x, k, b)"
    checked(single(node, ["N", 4, *sizes], k=(4, 4 // groups, *kernel), b=(4,)))


@settings(max_examples=100)
@given(
    windows(),
    st.sampled_from(
        ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<p=3, "]
    ),
    st.integers(0, 1),
)
def test_pooling(window, start, ceil_mode):
    sizes, _, text = window
    checked(single(f"y = {start}{text}, ceil_mode={ceil_mode}>(x)", ["N", 2, *sizes], 22))


def test_several_images_in_one_row():
    node = "f = Reshape(x, frames)  c = Conv(f, k)  y = Reshape(c, clips)"
    checked(single(node, ["N", 3, 2, 4], frames=[-1, 2, 4], k=(5, 2, 2), clips=[-1, 3, 15]))


F32 = np.float32
OLD = [
    (7, "y = Softmax(x)", {}),
    (7, "p = LogSoftmax<axis=2>(x)  y = Mul(p, v)", {"v": (4,)}),
    (7, "y = Hardmax<axis=2>(x)", {}),
    (7, "y = Clip<min=-0.5>(x)", {}),
    (7, "y = Slice<starts=[1,-3], ends=[9,-1], axes=[2,3]>(x)", {}),
    (7, "y = Pad<pads=[0,0,1,-1,0,1,0,2], value=1.5>(x)", {}),
    (7, 'y = Pad<pads=[0,0,1,2,0,0,2,0], mode="reflect">(x)', {}),
    (7, "a, y = Split<axis=3, split=[1,3]>(x)", {}),
    (7, "a, y = Split<axis=1>(x)", {}),
    (7, "u = Unsqueeze<axes=[1,5]>(x)  y = Squeeze<axes=[1]>(u)", {}),
    (7, "y = ReduceSum<axes=[1,3], keepdims=0>(x)", {}),
    (7, 'y = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)', {}),
    (7, "y = BatchNormalization(x, a, a, a, v)", {"a": (2,), "v": np.ones(2, F32)}),
    (
        7,
        "y = BatchNormalization<spatial=0>(x, a, a, a, v)",
        {"a": (2, 3, 4), "v": np.ones((2, 3, 4), F32)},
    ),
    (7, "y, mask = Dropout<ratio=0.3>(x)", {}),
    (7, "y = Selu(x)", {}),
    (7, "y, i = TopK<k=2>(x)", {}),
    (7, "s = SpaceToDepth<blocksize=1>(x)  y = DepthToSpace<blocksize=1>(s)", {}),
    (7, "y = Tile(x, n)", {"n": [1, 2, 1, 2]}),
    (7, "c = Softmax(w)  y = Add(x, c)", {"w": (2, 3, 4)}),
    (9, "y = Upsample(x, s)", {"s": np.array([1, 1, 2, 3], F32)}),
    (9, "y = MeanVarianceNormalization<axes=[2,3]>(x)", {}),
    (10, 'y = Resize<mode="linear">(x, s)', {"s": np.array([1, 1, 0.7, 2], F32)}),
    (10, "q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)", {"s": F32(0.013)}),
    (
        11,
        'y = Resize<mode="cubic">(x, e, s)',
        {"s": np.array([1, 1, 2, 2], F32), "e": np.zeros(0, F32)},
    ),
    (
        11,
        "s = SplitToSequence<axis=3>(x)  a = SequenceAt(s, i)  t = SequenceConstruct(a, a)"
        "  y = ConcatFromSequence<axis=1, new_axis=1>(t)",
        {"i": -1},
    ),
    (12, 'y = Einsum<equation="ncij,ndij,cd->nj">(x, x, w)', {"w": (2, 2)}),
    (13, "y = MatMul(w, x)", {"w": (2, 5, 3)}),
    (13, "y = MatMul(w, x)", {"w": (5, 3)}),
    (18, "y = GroupNormalization<num_groups=1>(x, a, a)", {"a": (1,)}),
]


@pytest.mark.parametrize(("opset", "node", "weights"), OLD, ids=[case[1][:40] for case in OLD])
def test_older_opsets(opset, node, weights):
    checked(single(node, ["N", 2, 3, 4], opset, **weights))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("RNN", 1, ""),
        ("GRU", 3, ""),
        ("GRU", 3, "linear_before_reset=1, clip=0.7,"),
        ("LSTM", 4, ""),
        ("LSTM", 4, "input_forget=1, clip=0.7,"),
    ],
)
def test_recurrent_layers(kind, gates, attributes, direction):
    count = 2 if direction == "bidirectional" else 1
    cell, more = (["c"], ", h, p") if kind == "LSTM" else ([], "")
    outputs = ["y", "last", *cell]
    node = f'{kind}<{attributes} hidden_size=2, direction="{direction}">(x, w, r, b, , h{more})'
    text = f"""(float[4,N,3] x, float[{count},N,2] h) => (float[] {", float[] ".join(outputs)}) {{
        {", ".join(outputs)} = {node}
    }}"""
    sizes = {"w": (count, 2 * gates, 3), "r": (count, 2 * gates, 2), "b": (count, 4 * gates)}
    checked(model(text, p=(count, 6), **sizes))


def test_recurrent_activations_take_their_parameters_in_turn():
    node = """y = LSTM<hidden_size=2, activations=["HardSigmoid", "Softsign", "ScaledTanh"],
        activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.6]>(x, w, r)"""
    checked(single(node, [3, "N", 3], w=(1, 8, 3), r=(1, 8, 2)))


TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
COEFFICIENTS = [0.5, -1.0, 0.25, 2.0, -0.75, 0.1]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores", [1, 2, 3])
def test_linear_models(transform, scores):
    weights = f"coefficients={COEFFICIENTS[: 2 * scores]}, intercepts={COEFFICIENTS[-scores:]}"
    common = f'{weights}, post_transform="{transform}"'
    labels = [4, 9, 2][: max(2, scores)]
    node = f"label, y = ai.onnx.ml.LinearClassifier<{common}, classlabels_ints={labels}>(x)"
    checked(single(node, ["N", 2], output="int64[N] label, float[] y"))
    checked(single(f"y = ai.onnx.ml.LinearRegressor<{common}, targets={scores}>(x)", ["N", 2]))


ML = {
    "max": 'y = ml.Normalizer<norm="MAX">(x)',
    "l1": 'y = ml.Normalizer<norm="L1">(x)',
    "l2": 'y = ml.Normalizer<norm="L2">(x)',
    "vectorizer": "y = ml.FeatureVectorizer<inputdimensions=[2,4]>(x, x)",
    "outliers": """y = ml.SVMRegressor<coefficients=[0.5, -1.0, 0.3], rho=[0.5], one_class=1,
        n_supports=0, kernel_params=[0.0, 0.0, 0.0]>(x)""",
    "imputer": "y = ml.Imputer<imputed_value_floats=[0.5], replaced_value_float=1.7>(x)",
    "categories": "y = ml.OneHotEncoder<cats_int64s=[1,-1,4]>(x)",
    "encoded input": """i = Cast<to=7>(x)
        y = ml.LabelEncoder<keys_int64s=[1,0], values_floats=[0.37,2.5]>(i)""",
    "svm": f"""i, y = ml.SVMClassifier<coefficients={COEFFICIENTS + COEFFICIENTS[1:4]}, rho=[0.5],
        kernel_params=[0.0, 0.0, 0.0], classlabels_ints=[3,8,9]>(x)""",
    "labels": """i = ArgMax<axis=1>(x)
        t = ml.CategoryMapper<cats_int64s=[2,0], cats_strings=["a","b"]>(i)
        y = ml.LabelEncoder<keys_strings=["b"], values_floats=[7.0]>(t)""",
}


@pytest.mark.parametrize("name", ML)
def test_other_ml_operators(name):
    rows = np.array([[1.7, 2, -3], [0, 1, 4], [2, -1.2, 1], [-2, -1, -4]])
    checked(single(ML[name].replace("ml.", "ai.onnx.ml."), ["N", 3]), rows)
