"""Files, batch axes, refusals and limits."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_function, make_node, make_opsetid

from hecompile.errors import Error, FileError, ModelError, ResourceError
from hecompile.frontend import import_model
from hecompile.frontend.operators.table import operator_table
from tests.support.frontend import assert_close, checked, kinds, model, random_rows, run

DENSE = "(float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }"


def test_the_table_in_the_docs_comes_from_the_code():
    assert operator_table() in (Path(__file__).parents[2] / "docs/models.md").read_text()


@pytest.mark.parametrize("batch", ["N", "1", "3"])
def test_any_number_of_rows_passes_whatever_the_batch_axis(batch):
    count = -1 if batch == "N" else int(batch)
    text = f"""(float[{batch},2,4,4] x) => (float[{batch},3] y) {{
        c = Conv(x, k)  t = Transpose<perm=[2,0,3,1]>(c)  s = Mul(t, t)
        u = Transpose<perm=[1,0,2,3]>(s)  f = Reshape(u, shape)  y = MatMul(f, w)
    }}"""
    imported = checked(model(text, k=(2, 2, 3, 3), w=(8, 3), shape=np.array([count, 8])))
    assert imported.interface.inputs[0].shape == (2, 4, 4)
    assert imported.interface.outputs[0].shape == (3,)
    assert max(node.size for node in imported.graph.nodes.values()) == 32


@pytest.mark.parametrize(
    ("shape", "row", "output"),
    [("4", (4,), (3,)), ("5,N,4", (5, 4), (5, 3)), ("N,5,4", (5, 4), (5, 3))],
)
def test_the_batch_axis_may_be_absent_or_second(shape, row, output):
    imported = checked(model(f"(float[{shape}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=(4, 3)))
    assert (imported.interface.inputs[0].shape, imported.interface.outputs[0].shape) == (
        row,
        output,
    )


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_sequence_may_come_before_the_batch(batch):
    text = (
        f"(float[5,{batch},4] x) => (float[] y, float[] h) {{ y, h = RNN<hidden_size=2>(x, w, r) }}"
    )
    imported = checked(model(text, w=(1, 2, 4), r=(1, 2, 2)))
    assert imported.interface.inputs[0].shape == (5, 4)


def test_a_fixed_input_whose_first_axis_is_summed_is_one_row():
    text = "(float[3,4] x) => (float[4] y) { y = ReduceSum<keepdims=0>(x, axes) }"
    assert checked(model(text, axes=np.array([0]))).interface.inputs[0].shape == (3, 4)


def test_a_free_batch_axis_that_holds_only_for_one_row():
    text = "(float[N,2,2] x) => (float[N,3] y) { f = Reshape(x, shape)  y = MatMul(f, w) }"
    checked(model(text, shape=np.array([1, -1]), w=(4, 3)))


@pytest.mark.parametrize("shape", ["N,T,4", "1,T,4", "T,batch,4"])
def test_calibration_rows_settle_a_free_length(shape):
    axis = 0 if shape.startswith("T") else 1
    text = f"(float[{shape}] x) => (float[] y) {{ y = ReduceMean<keepdims=0>(x, axes) }}"
    source = model(text, axes=np.array([axis]))
    assert checked(source, row_shapes={"x": (6, 4)}).interface.inputs[0].shape == (6, 4)
    with pytest.raises(ModelError, match="calibration rows"):
        import_model(source)


def test_several_inputs_and_outputs_keep_their_order():
    text = """(float[N,4] b, float[N] a, float[4] fixed, float[N,2] unused)
        => (float[N,4] z, float[N,4] y, float[N] same) {
        column = Unsqueeze(a, one)  y = Mul(b, column)  s = Add(y, fixed)  z = Sigmoid(s)
        same = Identity(a)
    }"""
    imported = checked(model(text, one=np.array([1])))
    assert [spec.name for spec in imported.interface.outputs] == ["z", "y", "same"]
    assert imported.graph.inputs == ("b", "a", "fixed")
    assert list(imported.interface.encode({"a": np.zeros(2)})) == ["a"]


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, zero)  y = Sub(x, m)",
        "y = Softmax<axis=0>(x)",
        "t = Transpose(x)  y = MatMul(x, t)",
        "y = Gather(x, zero)",
        "first = Gather(x, zero)  y = Add(x, first)",
        "y = Slice(x, back, far, zero, back)",
        "y = CumSum(x, axis)",
        "y = Concat<axis=0>(x, x)",
    ],
)
def test_a_model_that_mixes_rows_is_refused(body):
    constants = {"zero": [0], "back": [-1], "far": [-(2**62)], "axis": 0}
    source = model(f"(float[N,4] x) => (float[] y) {{ {body} }}", **constants)
    with pytest.raises(ModelError, match="mixes the rows"):
        import_model(source)


def test_one_message_lists_every_node_that_is_refused():
    text = """(float[N,1,4,4] x) => (float[] y) {
        [first] a = Det(x)
        [second] p, i = MaxPool<kernel_shape=[2,2]>(x)
        [fine] q = Relu(p)
        [third] b = Conv(q, q)
        [fourth] c = local.Mystery(b, i, a)
        [fifth] d = NonZero(c)
        [dead] e = Unique(x)
        [sixth] y = Det(d)
    }"""
    with pytest.raises(ModelError) as refusal:
        import_model(model(text))
    message = str(refusal.value)
    assert all(
        repr(name) in message for name in ["first", "second", "third", "fourth", "fifth", "sixth"]
    )
    assert "fine" not in message and "dead" not in message
    assert "needs its input W to be a constant" in message


def test_names_in_a_refusal_cannot_steer_a_terminal():
    source = model("(float[N,4] x) => (float[] y) { y = NonZero(x) }")
    source.graph.node[0].name = source.graph.node[0].op_type = "\x1b[2J\n"
    with pytest.raises(ModelError) as refusal:
        import_model(source)
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_weights_must_be_finite(weight):
    with pytest.raises(ModelError, match="NaN or infinite"):
        import_model(model(DENSE, w=np.full((4, 3), weight, np.float32)))


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(FileError, match="cannot read"):
            import_model(path)


@pytest.mark.parametrize("content", [b"", b"not a model", b"PK\x03\x04" + bytes(40), b'{"a": 1}'])
def test_a_file_that_is_not_onnx(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(ModelError, match="not an ONNX model"):
        import_model(tmp_path / "model.json")


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_imports_or_is_refused(tmp_path_factory, changes):
    text = """(float[N,1,3,3] x) => (float[N,2] y) {
        c = Conv<strides=[1,1]>(x, k)  r = Elu(c)  f = Flatten(r)  g = Gemm(f, w)  y = Softmax(g)
    }"""
    content = bytearray(model(text, k=(1, 1, 2, 2), w=(4, 2)).SerializeToString())
    for position, byte in changes:
        content[position % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        assert import_model(path).graph.outputs
    except Error as error:
        assert str(error)


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        model(DENSE, w=(4, 3)), path, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    checked(path)
    with pytest.raises(ModelError, match="pass the model's path"):
        import_model(onnx.load(path, load_external_data=False))
    (tmp_path / "w.bin").unlink()
    with pytest.raises(FileError, match="same folder"):
        import_model(path)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_float_types(kind, dtype):
    weight = np.linspace(-1, 1, 12).reshape(4, 3).astype(dtype)
    imported = checked(model(DENSE.replace("float", kind), w=weight), tolerance=1e-3)
    assert imported.interface.outputs[0].dtype == dtype.__name__


@pytest.mark.parametrize("opset", [18, onnx.defs.onnx_opset_version()])
def test_a_model_that_onnxruntime_lacks_kernels_for_still_has_a_reference(opset):
    text = "(double[N,1,4] x) => (double[N,1,3] y) { y = Conv(x, k) }"
    imported = import_model(model(text, opset, k=np.array([[[1.0, -1.0]]])))
    rows = random_rows(imported)
    assert_close(imported.reference(rows)["y"], -np.diff(rows["x"]))
    assert_close(run(imported, rows)["y"], -np.diff(rows["x"]), 1e-12)


def nested_functions(depth):
    """Each function calls the one before it twice."""
    source = model(f"(float[N,4] x) => (float[N,4] y) {{ y = local.F{depth}(x) }}")
    imports = [make_opsetid("", 18), make_opsetid("local", 1)]
    for level in range(depth + 1):
        name, domain = (f"F{level - 1}", "local") if level else ("Sin", "")
        body = [make_node(name, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        source.functions.append(make_function("local", f"F{level}", ["a"], ["c"], body, imports))
    return source


def test_functions_are_inlined():
    assert kinds(checked(nested_functions(2))) == ["Function"]


def test_shape_arithmetic_and_constant_branches_are_folded():
    text = """(float[N,2,3] x) => (float[N,6] y) {
        s = Shape(x)  n = Gather(s, zero)  rest = Slice(s, one, three)  p = ReduceProd(rest)
        target = Concat<axis=0>(n, p)  wide = Greater(p, three)
        y = If(wide) <
            then_branch = a () => (float[N,6] flat) { flat = Reshape(x, target) },
            else_branch = b () => (float[] other) { other = Neg(x) }
        >
    }"""
    assert kinds(checked(model(text, zero=[0], one=[1], three=[3]))) == []


@pytest.mark.parametrize(
    "source",
    [
        nested_functions(40),
        model("(float[1,100000,100000] x) => (float[] y) { y = Relu(x) }"),
        *(
            model(
                f"(float[N,1,4,4] x) => (float[] y) {{ {body} }}",
                huge=[1, 1, 10**6, 10**6],
                pads=[10**6] * 8,
                k=(1, 1, 1, 1),
            )
            for body in (
                "c = ConstantOfShape(huge)  y = Add(x, c)",
                "y = Tile(x, huge)",
                "y = Pad(x, pads)",
                "y = Resize(x, , , huge)",
                "y = Conv<pads=[999999,999999,999999,999999]>(x, k)",
                "y = ConvTranspose<strides=[999999,999999]>(x, k)",
                'y = MaxPool<kernel_shape=[999999,999999], auto_pad="SAME_UPPER">(x)',
            )
        ),
    ],
)
def test_absurd_sizes_are_refused_before_any_work(source):
    with pytest.raises(ModelError, match=r"limit is|more than"):
        import_model(source)


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Relu(z)", "nothing computes"), ("a = Relu(y)  y = Add(a, x)", "cycle")],
)
def test_an_invalid_graph(body, cause):
    with pytest.raises(ModelError, match=cause):
        import_model(model(f"(float[N,4] x) => (float[N,4] y) {{ {body} }}"))


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"v{i + 1} = Sin(v{i})" for i in range(1200))
    assert kinds(checked(model(f"(float[N,2] v0) => (float[N,2] v1200) {{ {body} }}"))) == [
        "Function"
    ]


def test_an_input_past_the_limit_is_named_with_its_own_size():
    text = f"(float[N,{2**25 + 1}] x) => (float[] y) {{ y = Relu(x) }}"
    with pytest.raises(ModelError, match=r"'x' has 33,554,433 values a row.* limit is 33,554,432"):
        import_model(model(text))


def test_a_limit_names_the_node_that_passes_it():
    text = "(float[1,4] x) => (float[] y) { [big] y = Tile(x, times) }"
    with pytest.raises(ModelError, match=r"^Tile \('big'\) needs 400,000,000 values at once"):
        import_model(model(text, times=[1, 10**8]))


def test_a_file_past_the_limit_is_not_called_damaged(tmp_path):
    with open(tmp_path / "big.onnx", "wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ModelError, match="has 2,147,483,649 bytes"):
        import_model(tmp_path / "big.onnx")


def test_importing_keeps_within_the_memory_allowed_or_refuses_first():
    text = f"(float[N,{2**16}] x) => (float[] y) {{ s = Sin(x)  y = ReduceMean(s, axes) }}"
    source, outcomes = model(text, axes=[1]), set()
    for allowed in (2**20, 2**23, 2**24, 2**25):
        tracemalloc.start()
        try:
            outcomes.add(type(import_model(source, memory_bytes=allowed)))
        except ResourceError as error:
            outcomes.add(type(error))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < allowed
    assert len(outcomes) == 2


def test_onnxruntime_leaves_no_telemetry_behind(tmp_path):
    onnx.save(model(DENSE, w=(4, 3)), path := tmp_path / "model.onnx")
    script = f"""
import os, sys, numpy
from hecompile.frontend import import_model
imported = import_model({str(path)!r})
assert "onnxruntime" not in sys.modules
imported.reference({{"x": numpy.zeros((1, 4))}})
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    names = os.environ.keys() - {"ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME"}
    environment = {name: os.environ[name] for name in names} | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.rglob("*Microsoft*"))
