import runpy
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/cryptonets/demo.py"


def test_the_demo_classifies_encrypted_images(capsys):
    accuracy, agreement = runpy.run_path(str(DEMO))["main"](4096)

    assert accuracy > 0.98
    assert agreement >= 0.998
    assert "5: Linear, Square, Linear, Square, Linear" in capsys.readouterr().out
