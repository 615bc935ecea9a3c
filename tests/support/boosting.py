"""Small tables for two parties, and a merged model's scores."""

import numpy as np
import onnxruntime
import pandas as pd

from hecompile import boosting

OURS, THEIRS = ["age", "debt"], ["claims", "region"]


def people(count, seed=0):
    """Columns with few values, so that any sound binning is the same; some have gaps."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": [f"c{number}" for number in range(count)]})
    frame["age"] = rng.integers(20, 28, count)
    frame["debt"] = np.where(rng.random(count) < 0.2, np.nan, rng.integers(0, 6, count) / 10)
    frame["claims"] = np.where(rng.random(count) < 0.2, np.nan, rng.integers(0, 7, count))
    frame["region"] = rng.choice(["north", "south", "Île", None], count)
    risk = (frame.age - 24) / 3 + frame.debt.fillna(-0.2) * 3 - frame.claims.fillna(8) / 3
    risk += (frame.region == "Île") * 2.0 - frame.region.isna() + rng.normal(size=count)
    return frame.assign(cost=5e6 + 1000 * risk, fails=np.where(risk > 0, "yes", "no"))


def tables(frame, label="fails"):
    return (
        boosting.read_table(frame[["id", label, *OURS]], id="id", label=label),
        boosting.read_table(frame[["id", *THEIRS]][::-1], id="id"),
    )


def onnx_scores(model, frame):
    session, feeds = onnxruntime.InferenceSession(model), {}
    for spec in session.get_inputs():
        column, is_text = frame[[spec.name]], "string" in spec.type
        feeds[spec.name] = column.fillna("").to_numpy(object) if is_text else column.to_numpy("f4")
    return session.run(["score"], feeds)[0][:, 0]
