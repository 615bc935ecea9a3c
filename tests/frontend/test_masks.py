"""Attention masks that depend on an input, as the exporters spell them."""

import numpy as np
import pytest

import hecompile
from hecompile.frontend import import_model
from hecompile.ir.interpreter import walk
from tests.support.frontend import assert_close, checked, model, run

LOWEST = float(np.finfo(np.float32).min)
SPELLINGS = {
    "bert": "c = Cast<to=1>(m)  i = Sub(one, c)  o = Mul(i, low)  u = Unsqueeze(o, axis)"
    "  a = Add(s, u)",
    "keras": "c = Cast<to=1>(m)  u = Unsqueeze(c, axis)  i = Sub(one, u)  o = Mul(high, i)"
    "  a = Sub(s, o)",
    "less one": "c = Cast<to=1>(m)  u = Unsqueeze(c, axis)  i = Sub(u, one)  o = Mul(i, high)"
    "  a = Add(s, o)",
    "filled": "u = Unsqueeze(m, axis)  e = Equal(u, nothing)  a = Where(e, low, s)",
    "inverted": "u = Unsqueeze(m, axis)  c = Cast<to=1>(u)  i = Sub(one, c)  b = Cast<to=9>(i)"
    "  o = Where(b, low, i)  a = Add(s, o)",
    "causal too": "b = Cast<to=9>(m)  o = Where(b, zero, low)  u = Unsqueeze(o, axis)"
    "  both = Add(u, causal)  t = Add(s, both)  a = Div(t, one)",
}


def attention(spelling, low, width=5, ending="p = Softmax(a)  y = MatMul(p, x)"):
    text = f"""(float[N,{width},3] x, int64[N,{width}] m) => (y) {{
        q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)
        {SPELLINGS[spelling]}  {ending}
    }}"""
    numbers = {"one": 1, "zero": 0, "low": low, "high": -low}
    causal = np.triu(np.full((width, width), low, np.float32), 1)
    constants = {name: np.float32(number) for name, number in numbers.items()}
    return model(text, w=(3, 3), axis=[1], nothing=0, causal=causal, **constants)


def padded(count=12, width=5, shortest=1):
    rng = np.random.default_rng(0)
    lengths = np.arange(count) % (width + 1 - shortest) + shortest
    mask = np.arange(width) < lengths[:, None]
    return {"x": rng.normal(size=(count, width, 3)).astype(np.float32), "m": mask.astype(np.int64)}


@pytest.mark.parametrize("low", [-1e4, -1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_huge_number_is_left_in_the_graph(spelling, low):
    if np.isinf(low) and "Mul(" in SPELLINGS[spelling]:
        pytest.skip("the model itself multiplies zero by infinity")
    imported = checked(attention(spelling, low), padded())
    values = walk(imported.graph, imported.interface.encode(padded()))
    assert max(np.abs(value).max() for _, value in values) < 100


@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_any_positions_may_be_hidden(width):
    rows = padded(40, width)
    rows["m"] = np.random.default_rng(1).integers(0, 2, (40, width))
    checked(attention("bert", LOWEST, width), rows)


@pytest.mark.parametrize(
    ("spelling", "low"), [("bert", -1e4), ("bert", -1e9), ("filled", -1e4), ("filled", -np.inf)]
)
def test_a_row_that_is_hidden_whole_is_as_the_model_has_it(spelling, low):
    ending = "p = Softmax(a)  n = IsNaN(p)  f = Where(n, zero, p)  y = MatMul(f, x)"
    checked(attention(spelling, low, ending=ending), padded(shortest=0), 2e-3)


@pytest.mark.parametrize("ending", ["y = Softmax(a)", "y = ArgMax<axis=2>(a)"])
@pytest.mark.parametrize(("spelling", "low"), [("bert", LOWEST), ("filled", -np.inf)])
def test_the_client_masks_final_scores(spelling, low, ending):
    imported = checked(attention(spelling, low, ending=ending), padded())
    values = walk(imported.graph, imported.interface.encode(padded()))
    assert max(np.abs(value).max() for _, value in values) < 100


def test_a_mask_input_must_hold_zeros_and_ones():
    assert import_model(attention("bert", LOWEST)).interface.inputs[1].tokens == (0, 1)


def test_a_large_factor_on_ordinary_values_is_no_mask():
    text = """(float[N,3] x) => (y) {
        s = MatMul(x, w)  t = Mul(x, x)  u = MatMul(t, tiny)  o = Mul(u, low)  a = Add(s, o)
        p = Softmax(a)  y = MatMul(p, w)
    }"""
    tiny = np.eye(3, dtype=np.float32) * 1e-4
    imported = checked(model(text, w=(3, 3), tiny=tiny, low=np.float32(-2e4)))
    assert imported.interface.inputs[0].tokens is None


@pytest.mark.slow
def test_padded_attention_compiles():
    source, rows = attention("bert", LOWEST, 3), padded(900, 3)
    rows["x"] = rows["x"].clip(-1, 1)
    program = hecompile.compile(source, {name: x[:800] for name, x in rows.items()})
    new = {name: x[800:] for name, x in rows.items()}
    assert_close(program.simulate(new), run(import_model(source), new)["y"], 0.05)
