import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).parents[2]


def test_the_readmes_commands_give_the_models_diagnoses(tmp_path):
    readme = (ROOT / "examples/tabular/README.md").read_text()
    for line in re.findall(r"^(?:python|hecompile) .*", readme, re.MULTILINE):
        program, *arguments = shlex.split(line.replace("examples/", f"{ROOT}/examples/"))
        module = ["-m", program] if program == "hecompile" else []
        subprocess.run([sys.executable, *module, *arguments], cwd=tmp_path, check=True)

    rows, found = (
        np.loadtxt(tmp_path / "tabular" / name, np.float32, delimiter=",", skiprows=1)
        for name in ("patients.csv", "diagnoses.csv")
    )
    session = onnxruntime.InferenceSession(tmp_path / "tabular/trees.onnx")
    labels, probabilities = session.run(None, {"measurements": rows})
    assert np.mean(found[:, 0] == labels) >= 0.99
    assert np.abs(found[:, 1:] - probabilities).mean() < 0.01
