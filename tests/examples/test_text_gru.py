import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/text_gru/main.py"


@pytest.mark.slow
def test_a_gru_names_the_language_of_an_encrypted_surname(capsys):
    simulated, encrypted = runpy.run_path(str(EXAMPLE))["main"](["Rodriguez"], 2, tolerance=0.05)

    assert simulated >= 0.93
    assert encrypted == 1
    assert "Rodriguez, encrypted: Spanish" in capsys.readouterr().out
