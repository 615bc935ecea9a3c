import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/sklearn_pipeline/main.py"


def test_a_pipeline_keeps_its_predictions_under_encryption():
    accuracy, agreement = runpy.run_path(str(EXAMPLE))["main"]()

    assert accuracy > 0.94
    assert agreement >= 0.98
