"""`--device cuda` says what is missing."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda import pathfinder

from hecompile.backends.ckks.lower import lower
from hecompile.circuits.ckks.gpu_evaluator import CudaEvaluator
from hecompile.errors import ResourceError
from hecompile.ir.graph import Graph, Input
from hecompile.runtime.schemes.protocol import scheme
from tests.support.ckks import target_for
from tests.support.cuda import Device, DriverError, Stream
from tests.support.graphs import dense


@pytest.fixture(scope="module")
def lowered():
    rng = np.random.default_rng(0)
    graph = Graph({"x": Input(shape=(1,)), "y": dense(rng, "x", 1, 1)}, {"y": "y"})
    return lower(graph, target_for({"x": rng.normal(size=(9, 1))}, batch_size=4096))


@pytest.fixture
def start(lowered, simulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=simulated))
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda _: None)
    return lambda: scheme("ckks").load_server(lowered.server).evaluator({}, "cuda", 1)


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_with_everything_there(start):
    assert isinstance(start(), CudaEvaluator)


@pytest.mark.parametrize("package", ["cupy", "numba_cuda"])
def test_no_extra(start, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ResourceError, match=rf"'{package}'.*pip install.*\[cuda\]"):
        start()


def test_no_library(start, monkeypatch):
    missing = raising(pathfinder.DynamicLibNotFoundError())
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(ResourceError, match=r"'cublas'.*pip install.*\[cuda\]"):
        start()


@pytest.mark.parametrize(("version", "words"), [(0, "is not installed"), (11080, "only .* 11")])
def test_no_driver(start, simulated, version, words):
    simulated.runtime.driverGetVersion = lambda: version
    with pytest.raises(ResourceError, match=f"driver {words}"):
        start()


def test_no_gpu(start, simulated):
    simulated.runtime.getDeviceCount = raising(DriverError("cudaErrorNoDevice"))
    with pytest.raises(ResourceError, match="finds no GPU"):
        start()


def test_an_old_gpu(start, monkeypatch):
    monkeypatch.setattr(Device, "compute_capability", "61")
    with pytest.raises(ResourceError, match=r"capability 6\.1"):
        start()


def test_the_stand_in_offers_only_what_cupy_has(simulated):
    real = pytest.importorskip("cupy").cuda
    pathfinder.load_nvidia_dynamic_lib("cublas")
    for module in ("runtime", "driver", "memory", "cublas"):
        for name, value in vars(getattr(simulated, module)).items():
            theirs = getattr(getattr(real, module), name)
            assert theirs == value if isinstance(value, int) else callable(theirs)
    classes = {"MemoryPool": simulated.MemoryPool(), "Module": simulated.Module()}
    for name, ours in (classes | {"Device": Device, "Stream": Stream}).items():
        offered = {each for each in vars(ours) if not each.startswith("_")} - {"add"}
        assert offered <= set(dir(getattr(real, name)))
