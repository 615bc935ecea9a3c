from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
CRYPTONETS = ROOT / "examples/cryptonets"


@pytest.fixture(scope="session")
def reference_networks():
    """The ONNX file of each trained MNIST network, by name."""
    paths = [*sorted(ROOT.glob("benchmarks/networks/*.onnx")), CRYPTONETS / "cryptonets.onnx"]
    return {path.stem: path for path in paths}


@pytest.fixture(scope="session")
def mnist():
    """5,000 `calibration` and 4,096 `test` images, as the reference networks take them."""
    calibration, test = (
        np.load(CRYPTONETS / f"mnist_{part}.npz")["x"] / np.float32(255)
        for part in ("train", "test")
    )
    return SimpleNamespace(calibration=calibration, test=test)


@pytest.fixture(scope="session")
def third_party():
    """The folder of ONNX files that other people exported, which cannot be distributed."""
    folder = ROOT.parent / "shared/third_party"
    if not folder.is_dir():
        pytest.skip("no shared/third_party folder beside the checkout")
    return folder
