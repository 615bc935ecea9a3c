import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/federated_averaging/train.py"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("flwr"), reason="needs the extra `flower`")
def test_screening_keeps_out_updates_that_ruin_clear_averaging():
    command = [sys.executable, EXAMPLE, "--rounds", "2", "--attack", "scale"]
    printed = subprocess.check_output(command, text=True)
    encrypted, clear = map(float, re.findall(r"([\d.]+)%", printed))
    assert encrypted > 75 > 40 > clear
