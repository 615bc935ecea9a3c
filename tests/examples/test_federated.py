import runpy
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples/federated"


def test_encrypted_averaging_trains_like_clear_averaging(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    train = runpy.run_path(str(EXAMPLE / "train.py"))
    encrypted_mean = train["encrypted_mean"](tmp_path)

    def checked_mean(updates):
        mean = encrypted_mean(updates)
        np.testing.assert_allclose(mean, train["clear_mean"](updates), atol=1e-4)
        return mean

    weights = train["federate"](checked_mean, rounds=3)
    images, labels = train["mnist"]("test")
    assert train["network"].accuracy(weights, images[:500], labels[:500]) > 0.85
