import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import hecompile
from hecompile.boosting import Half
from hecompile.cli import run
from tests.support.boosting import onnx_scores

EXAMPLE = Path(__file__).parents[2] / "examples/boosting"


@contextmanager
def started(listening, connecting):
    """Both commands as processes, on a free port."""

    def start(line, port):
        command = [sys.executable, "-m", *shlex.split(line.replace("8000", port))]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    with start(listening, "0") as first:
        port = first.stderr.readline().rpartition(":")[2].strip()
        with start(connecting, port) as second:
            try:
                yield first, second
            finally:
                first.kill()
                second.kill()


@pytest.mark.slow
def test_the_readmes_commands_survive_a_killed_party_and_find_the_tumours(tmp_path, monkeypatch):
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^hecompile .*", (EXAMPLE / "README.md").read_text(), re.MULTILINE)

    with started(*lines[:2]) as (clinic, laboratory):
        files = [Path(f"{name}.half.checkpoint") for name in ("clinic", "laboratory")]
        while laboratory.poll() is None and not all(f.exists() and f.stat().st_size for f in files):
            time.sleep(0.005)
        laboratory.kill()
        assert "Run both commands again to resume" in clinic.stderr.read()
    first_tree = Half.load(files[0]).trees[0]
    for pair in (lines[:2], lines[2:4]):
        with started(*pair) as parties:
            assert [party.wait() for party in parties] == [0, 0]
    assert Half.load("clinic.half").trees[0] == first_tree

    assert run(shlex.split(lines[4])[1:]) == run(["inspect", "clinic.half"]) == 0
    new = pd.read_csv("clinic_new.csv").merge(pd.read_csv("laboratory_new.csv"))
    scores = pd.read_csv("scores.csv")
    assert scores.patient.tolist() == new.patient.tolist()
    assert roc_auc_score(new.malignant, scores.score) > 0.97
    assert onnx_scores("tumours.onnx", new) == pytest.approx(scores.score, abs=1e-6)
    program = hecompile.compile("tumours.onnx", calibration=new)
    assert program.simulate(new)[:, 0] == pytest.approx(scores.score, abs=0.01)
