"""If, Loop and Scan."""

import numpy as np
import pytest

from hecompile.common.progress import listening
from hecompile.errors import ModelError
from hecompile.frontend import import_model
from tests.support.frontend import checked, kinds, model

CELL = "a = MatMul(now, w)  b = MatMul(h, r)  s = Add(a, b)  next = Tanh(s)"
START = "shape = Shape<end=1>(x)  size = Concat<axis=0>(shape, two)  start = ConstantOfShape(size)"
WEIGHTS = {"w": (3, 2), "r": (2, 2), "two": [2], "yes": True, "one": 1, "four": 4, "zero": 0}


def loop(count, condition, again, steps=4):
    text = f"""(float[N,{steps},3] x) => (last, all) {{
        {START}
        last, counted, seen = Loop({count}, {condition}, start, zero) <body = step (
            int64 i, bool go, float[N,2] h, int64 counter
        ) => (bool again, float[N,2] next, int64 more, float[N,2] copy) {{
            now = Gather<axis=1>(x, i)  {CELL}  more = Add(counter, one)  {again}
            copy = Identity(next)
        }}>
        all = Transpose<perm=[1,0,2]>(seen)
    }}"""
    return model(text, most=2**63 - 1, steps=steps, **WEIGHTS)


@pytest.mark.parametrize(
    ("count", "condition", "again"),
    [
        ("four", "yes", "again = Identity(go)"),
        ("four", '""', "again = Identity(yes)"),
        ("four", "yes", "again = Less(i, one)"),
        ('""', "yes", "again = Less(more, four)"),
        ("most", "yes", "again = Less(more, four)"),  # As tf2onnx writes a Keras layer.
    ],
)
def test_a_loop_is_unrolled_until_it_ends(count, condition, again):
    imported = checked(loop(count, condition, again))
    # The last step's Tanh is the client's.
    assert kinds(imported).count("Function") == imported.interface.outputs[1].shape[0] - 1
    assert "Loop" in {layer.operator for layer in imported.layers}


def test_a_loop_may_collect_a_sequence():
    text = """(float[N,4,3] x) => (y) {
        empty = SequenceEmpty()
        full = Loop(four, yes, empty) <body = step (int64 i, bool go, seq(float[N,2]) before)
            => (bool again, seq(float[N,2]) after) {
            now = Gather<axis=1>(x, i)  a = MatMul(now, w)  after = SequenceInsert(before, a)
            again = Identity(go)
        }>
        y = ConcatFromSequence<axis=1, new_axis=1>(full)
    }"""
    checked(model(text, **WEIGHTS))


@pytest.mark.parametrize("output", ["axes=[1]", "axes=[-2], scan_output_directions=[1]"])
@pytest.mark.parametrize("direction", [0, 1])
def test_a_scan_is_unrolled(direction, output):
    text = f"""(float[N,4,3] x) => (last, all) {{
        {START}
        last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1],
            scan_input_directions=[{direction}], scan_output_{output},
            body = step (float[N,2] h, float[N,3] now) => (float[N,2] next, float[N,2] copy) {{
                {CELL}  copy = Identity(next)
            }}>
    }}"""
    checked(model(text, **WEIGHTS))


def test_distances_to_many_points_take_one_product():
    text = """(float[N,3] x) => (y) {
        same, all = Scan(x, points) <num_scan_inputs=1,
            body = step (float[N,3] a, float[3] point) => (float[N,3] b, float[N] distance) {
                b = Identity(a)  d = Sub(a, point)
                distance = ReduceSumSquare<axes=[1], keepdims=0>(d)
            }>
        y = Transpose(all)
    }"""
    assert kinds(checked(model(text, 17, points=(50, 3)))).count("Multiply") == 1


def test_a_loop_cannot_end_on_an_encrypted_value():
    again = "top = ReduceMax<keepdims=0>(next)  limit = Cast<to=1>(one)  again = Less(top, limit)"
    source = loop("four", "yes", again)
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    with pytest.raises(ModelError, match="ends on a condition that depends on the model's inputs"):
        import_model(source)


def test_a_refusal_names_the_node_inside_a_loop():
    source = loop("four", "yes", "again = Identity(go)")
    source.graph.node[3].attribute[0].g.node[4].op_type = "Det"
    with pytest.raises(ModelError, match=r"Loop \(.*\) holds Det, which is not supported"):
        import_model(source)


def recurrent(steps):
    text = f"(float[{steps},N,3] x) => (h) {{ y, h = RNN<hidden_size=2>(x, w, r) }}"
    return model(text, w=(1, 2, 3), r=(1, 2, 2))


@pytest.mark.parametrize(
    "source", [recurrent(200_001), loop("steps", "yes", "again = Identity(go)", 200_001)]
)
def test_too_many_steps_are_refused_before_they_are_unrolled(source):
    reports = []
    with (
        listening(lambda *report: reports.append(report)),
        pytest.raises(ModelError, match="has 200,001 steps, which unroll to"),
    ):
        import_model(source)
    assert len(reports) < 10


def test_a_loop_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("hecompile.frontend.onnx.control_flow.MOST_OPEN_STEPS", 3)
    with pytest.raises(ModelError, match="has not ended after 3 steps"):
        import_model(loop('""', "yes", "again = Identity(go)"))


def test_unrolling_reports_each_step():
    reports = []
    with listening(lambda *report: reports.append(report)):
        import_model(recurrent(9))
    steps = [done for label, done, total in reports if total == 9]
    np.testing.assert_array_equal(steps, range(10))
