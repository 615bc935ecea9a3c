"""What the graph is made of, and what is left to the client."""

import numpy as np
import pytest

from hecompile.errors import InputError, ModelError
from hecompile.frontend import import_model
from hecompile.ir.factors import Convolution, Dense
from hecompile.ir.graph import Function, Linear
from hecompile.ir.interpreter import walk
from hecompile.runtime.formats.records import restore, store
from hecompile.runtime.interface.steps import Interface
from tests.support.frontend import checked, kinds, model, random_rows

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "seven": 7, "learned": 0.7310586}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}


def after_a_layer(body, output="float"):
    text = f"(float[N,4] input) => ({output}[] y) {{ x = MatMul(input, w)  {body} }}"
    return model(
        text, w=(4, 4), v=(4,), axes=[1], pads=[0, 1, 0, 0], labels=[7, 5, 3, 1], **CONSTANTS
    )


def between_layers(body):
    return checked(after_a_layer(f"{body}  y = MatMul(h, w)"))


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(x)  h = Mul(x, s)",
        "a = Div(x, two)  e = Erf(a)  b = Add(e, one)  c = Mul(x, b)  h = Mul(c, half)",
        "p = Pow(x, three)  a = Add(x, p)  t = Tanh(a)  b = Add(t, one)  h = Mul(b, x)",
        "a = Mul(x, half)  h = Max(x, a)",
        "g = Greater(x, learned)  e = Exp(x)  h = Where(g, x, e)",
        "a = Abs(x)  b = Add(a, one)  h = Div(x, b)",
        "a = Mul(x, v)  r = Relu(a)  h = Sub(r, x)",
    ],
)
def test_elementwise_operators_on_one_value_are_one_function(body):
    assert kinds(between_layers(body)) == ["Linear", "Function", "Linear"]


def test_weights_around_a_function_stay_linear():
    imported = between_layers("a = Add(x, v)  r = Relu(a)  h = Mul(r, v)")
    assert kinds(imported) == ["Linear", "Linear", "Function", "Linear", "Linear"]


@pytest.mark.parametrize(
    ("body", "products"),
    [
        ("h = Pow(x, two)", 1),
        ("h = Pow(x, seven)", 4),
        ("a = Sub(one, x)  b = Mul(a, x)  h = Add(b, x)", 1),
    ],
)
def test_polynomials_stay_exact(body, products):
    found = kinds(between_layers(body))
    assert "Function" not in found and found.count("Multiply") == products


def test_moving_data_costs_no_node_and_layers_keep_their_kind():
    text = """(float[N,4,4,2] x) => (float[] y) {
        t = Transpose<perm=[0,3,1,2]>(x)  c = Conv(t, k)  p = AveragePool<kernel_shape=[2,2]>(c)
        r = Reshape(p, shape)  a = Transpose(r)  b = Transpose(a)  y = MatMul(b, w)
    }"""
    imported = checked(model(text, k=(3, 2, 2, 2), w=(4, 5), shape=[0, 3, 4]))
    conv, pool, dense = (n for n in imported.graph.nodes.values() if isinstance(n, Linear))
    assert isinstance(conv.factors[-1], Convolution) and conv.shape == (3, 3, 3)
    assert [(type(f), f.groups) for f in pool.factors] == [(Convolution, 3)]
    assert [(type(f), f.repeat) for f in dense.factors] == [(Dense, 3)] and dense.shape == (3, 5)


def test_layers_read_the_pieces_of_a_concatenation_directly():
    text = """(float[N,2,3] x) => (float[] y, float[] z) {
        a = Sin(x)  b = Cos(x)  c = Concat<axis=1>(a, b)  y = Conv(c, k)
        f = Flatten(c)  z = MatMul(f, w)
    }"""
    nodes = checked(model(text, k=(3, 4, 2), w=(12, 2))).graph.nodes
    layers = [node for node in nodes.values() if isinstance(node, Linear)]
    assert [(type(nodes[n.source]), len(n.factors)) for n in layers] == [(Function, 1)] * 4


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Relu(x)", "float"),
        ("y = Pow(two, x)", "float"),
        ("t = Tanh(x)  a = Mul(t, half)  y = Add(a, half)", "float"),
        ("p = Sigmoid(x)  q = Sub(one, p)  y = Concat<axis=1>(q, p)", "float"),
        ("e = Exp(x)  s = ReduceSum(e, axes)  y = Div(e, s)", "float"),
        ("p = LogSoftmax(x)  i = ArgMax<axis=1>(p)  y = Gather(labels, i)", "int64"),
        ("p = Sigmoid(x)  y = Greater(p, half)", "bool"),
    ],
)
def test_a_final_activation_and_what_follows_are_the_clients(body, output):
    imported = checked(after_a_layer(body, output))
    assert kinds(imported) == ["Linear"]
    assert restore(Interface, store(imported.interface)).outputs == imported.interface.outputs


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("s = Sigmoid(x)  y = Mul(s, learned)", "float"),
        ("s = Sigmoid(x)  y = Add(s, v)", "float"),
        ("y = Clip(x, , learned)", "float"),
        ("y = Greater(x, learned)", "bool"),
        ("s = Softmax(x)  y = Pad(s, pads, learned)", "float"),
    ],
)
def test_learned_constants_never_reach_the_client(body, output):
    stored = store(checked(after_a_layer(body, output)).interface)
    assert "0.731" not in str(stored.meta)
    assert all((array == np.rint(array)).all() for array in stored.arrays.values())


def test_a_learned_half_precision_number_is_not_taken_for_a_round_one():
    text = "(float16[N,4] x) => (float16[] y) { s = Sigmoid(x)  y = Mul(s, gain) }"
    assert not checked(model(text, gain=np.float16(0.731)), tolerance=2e-3).interface.tail


def test_hidden_values_are_summed_before_the_client_sees_them():
    text = "(float[N,4] a, float[N,4] b) => (float[] y) { p = Relu(a)  q = Relu(b)  y = Add(p, q) }"
    assert kinds(checked(model(text))) == ["Function", "Function", "Add"]
    assert kinds(checked(after_a_layer("r = Relu(x)  y = ReduceSum(r, axes)")))[1] == "Function"


def test_what_only_the_client_computes_cannot_go_back_to_the_server():
    body = "f = Hardmax<axis=1>(x)  y = Mul(f, v)"
    with pytest.raises(ModelError, match="only the client"):
        import_model(after_a_layer(body))


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8])
@pytest.mark.parametrize("mask", ["", "-inf", "-1e9"])
def test_softmax_inside_a_network_stays_as_small_as_its_scores(width, mask):
    offsets = np.triu(np.full((width, width), float(mask or 0), np.float32), 1)
    text = f"""(float[N,{width},{width}] x) => (float[] y) {{
        a = Mul(x, ten)  m = Add(a, offsets)  p = Softmax(m)  y = MatMul(p, w)
    }}"""
    imported = checked(model(text, ten=np.float32(10), offsets=offsets, w=(width, 2)))
    values = walk(imported.graph, imported.interface.encode(random_rows(imported)))
    assert max(np.abs(value).max() for _, value in values) < 100


@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        ("int64", "i = Identity(x)"),
        ("float", "i = Cast<to=7>(x)"),
        ("float", "c = Cast<to=7>(x)  n = Less(c, zero)  up = Add(c, six)  i = Where(n, up, c)"),
    ],
)
def test_token_ids_are_sent_as_flags(kind, ids):
    text = f"({kind}[N,3] x) => (float[] y) {{ {ids}  y = Gather(table, i) }}"
    imported = checked(model(text, table=(6, 2), zero=0, six=6))
    assert imported.interface.inputs[0].tokens == (0, 5)
    assert [imported.graph.nodes[name].shape for name in imported.graph.inputs] == [(3, 6)]
    assert kinds(imported) == ["Linear"]
    for unknown in (6, -1, np.nan):
        with pytest.raises(InputError, match="none of the model's 6 ids"):
            imported.interface.encode({"x": np.array([[0, unknown, 1]])})


def test_a_gru_step_takes_two_functions_and_three_levels():
    def levels(steps):
        text = f"""(float[{steps},N,3] x) => (float[] h) {{
            y, h = GRU<hidden_size=2, linear_before_reset=1>(x, w, r)
        }}"""
        depth = {}
        for name, node in checked(model(text, w=(1, 6, 3), r=(1, 6, 2))).graph.nodes.items():
            cost = (
                100 if isinstance(node, Function) else type(node).__name__ in ("Linear", "Multiply")
            )
            depth[name] = cost + max((depth[source] for source in node.sources), default=0)
        return max(depth.values())

    assert levels(4) - levels(3) == 2 * 100 + 3
