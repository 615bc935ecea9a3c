import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/pytorch_cnn/main.py"


@pytest.mark.slow
def test_a_cnn_keeps_its_predictions_under_encryption():
    simulated, encrypted = runpy.run_path(str(EXAMPLE))["main"](500, tolerance=0.1)

    assert simulated >= 0.9
    assert encrypted >= 0.75
