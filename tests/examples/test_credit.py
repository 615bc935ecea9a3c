import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hecompile

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_readmes_commands_give_the_pipelines_decisions(tmp_path):
    readme = (ROOT / "examples/credit/README.md").read_text()
    url = ""
    with ExitStack() as stack:
        for line in re.findall(r"^(?:python|hecompile) .*", readme, re.MULTILINE):
            line = line.replace("examples/", f"{ROOT}/examples/")
            program, *arguments = shlex.split(line.replace("http://127.0.0.1:8000", url))
            if arguments[0] == "serve":  # On a free port, and in the background.
                url = stack.enter_context(hecompile.Service(tmp_path / arguments[1], port=0)).url
                continue
            module = ["-m", program] if program == "hecompile" else []
            subprocess.run([sys.executable, *module, *arguments], cwd=tmp_path, check=True)

    history, applicants, decisions = (
        pd.read_csv(tmp_path / f"credit/{name}.csv")
        for name in ("history", "applicants", "decisions")
    )
    example = runpy.run_path(str(ROOT / "examples/credit/train.py"))
    pipeline, rows = example["trained"](history), example["features"](applicants)
    assert applicants[["home", "income"]].isna().any().all()
    assert np.mean(decisions["output_label"] == pipeline.predict(rows)) >= 0.98
    np.testing.assert_allclose(decisions.iloc[:, 1:], pipeline.predict_proba(rows), atol=0.02)
