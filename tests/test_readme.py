"""The README's commands and code run, and every link in the docs leads somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/cryptonets"


def block(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", (ROOT / "README.md").read_text())[1]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.load(EXAMPLE / "mnist_test.npz")["x"] / np.float32(255)
    shutil.copy(EXAMPLE / "cryptonets.onnx", "model.onnx")
    np.save("rows.npy", images[3:1000])
    np.save("inputs.npy", images[:3])
    return onnxruntime.InferenceSession("model.onnx").run(None, {"input": images[:3]})[0]


def test_commands(expected):
    for line in block("sh").splitlines():
        subprocess.run([sys.executable, "-m", *shlex.split(line, comments=True)], check=True)
    assert np.allclose(np.load("outputs.npy"), expected, atol=2e-3)


def test_code(expected):
    names = {}
    exec(block("python"), names)
    assert np.allclose(names["outputs"], expected, atol=2e-3)


@pytest.mark.parametrize(
    "page",
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
