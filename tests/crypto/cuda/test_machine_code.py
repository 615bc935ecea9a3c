"""Every kernel compiles for real cards, and takes its arguments as they are passed."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from numba.cuda import dispatcher

from hecompile.crypto.ring.cuda import machine_code
from hecompile.crypto.ring.cuda.kernel import Array
from hecompile.crypto.ring.cuda.view import View
from tests.support.cuda import KERNELS


@pytest.fixture(autouse=True)
def no_card(monkeypatch):
    """numba asks for the card's generation when it compiles a function that a kernel calls."""
    card = SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: card)


def example(kind):
    if not isinstance(kind, Array):
        return 1
    return View(
        None, 0, (1,) * kind.dimensions, (8,) * kind.dimensions, np.dtype(kind.element), None
    )


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_every_kernel_compiles(kernel, architecture):
    text = machine_code.ptx(kernel, architecture)
    assert f".target sm_{architecture}\n" in text and f".entry {kernel.name}(" in text
    fields = kernel.flatten(list(map(example, kernel.parameters)))
    declared = re.findall(rf"\.param \.(\w+) {kernel.name}_param", text)
    assert declared == ["f64" if isinstance(field, float) else "u64" for field in fields]
    assert ".extern" not in text
    assert machine_code.assemble(text, architecture).startswith(b"\x7fELF")


def test_a_modular_product_keeps_its_rounded_half():
    """Fused into a later sum, `a * b` would no longer match the error that is added back."""
    text = machine_code.ptx(KERNELS["hecompile_tensor"], 90)
    operands = r"\s+(%fd\d+), (%fd\d+), (%fd\d+)"
    products = {(a, b): high for high, a, b in re.findall(r"mul\.f64" + operands, text)}
    negated = {
        value: result for result, value in re.findall(r"neg\.f64\s+(%fd\d+), (%fd\d+)", text)
    }
    fused = {fields[1:] for fields in re.findall(r"fma\.rn\.f64" + operands + r", (%fd\d+)", text)}
    assert sum((*pair, negated.get(high)) in fused for pair, high in products.items()) == 4


def test_the_assembler_fuses_nothing():
    """Left to itself, it would fuse a `mul` into an `add`, but never a `mul.rn`."""
    source = """.version 8.0\n.target sm_80\n.address_size 64
    .visible .entry square_and_add(.param .u64 x) {
        .reg .f64 %a, %b; .reg .u64 %at;
        ld.param.u64 %at, [x]; ld.f64 %a, [%at];
        mul.rn.f64 %b, %a, %a; add.f64 %b, %b, %a;
        st.f64 [%at], %b; ret;
    }"""
    fusible = source.replace("mul.rn", "mul")
    assert machine_code.assemble(fusible, 80) == machine_code.assemble(source, 80)


def test_machine_code_is_kept_where_it_can_be(monkeypatch, tmp_path):
    kernel = KERNELS["hecompile_assign"]
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path):
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder))
        code = machine_code.machine_code(kernel, 80)
    (entry,) = tmp_path.glob("hecompile/*")
    entry.write_bytes(entry.read_bytes()[:100])
    code = machine_code.machine_code(kernel, 80)
    assert len(code) > 100
    monkeypatch.delattr(machine_code, "ptx")
    assert machine_code.machine_code(kernel, 80) == code
