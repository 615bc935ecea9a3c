"""Comparisons run on a tiny ring in the simulator, or with `-m gpu` at real sizes on a card."""

import pytest

from hecompile.crypto.ring.cuda.detect import find_cuda

pytest.importorskip("numba_cuda", reason="needs the extra 'cuda'")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and runs only under `-m gpu`")


def pytest_collection_modifyitems(config, items):
    if config.option.markexpr != "gpu":
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture
def simulated(monkeypatch):
    """Small tiles and slots, so that tiny stacks take two sweeps and several pieces."""
    from hecompile.crypto.ring.cuda import card, transform
    from tests.support.cuda import SimulatedCuda

    monkeypatch.setattr(transform, "TILE", 32)
    monkeypatch.setattr(card, "SLOT_BYTES", 512)
    monkeypatch.setattr(card, "THREAD_BYTES", 200)
    monkeypatch.setattr(card, "machine_code", lambda *_: b"")
    return SimulatedCuda()


@pytest.fixture
def cuda(request):
    return (
        find_cuda()
        if request.node.get_closest_marker("gpu")
        else request.getfixturevalue("simulated")
    )
