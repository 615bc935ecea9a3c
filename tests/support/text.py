"""Made-up tables and documents, and scikit-learn pipelines on them."""

import warnings

import numpy as np
import pandas as pd
from skl2onnx import to_onnx

HOMES = ["rent", "owner", "parents", "Zürich flat", "none"]
JOBS = ["fixed", "freelance", "007"]
WORDS = [
    "good",
    "bad",
    "dull",
    "film",
    "plot",
    "very",
    "not",
    "the",
    "a",
    "Great",
    "AWFUL",
    "café",
    "ΟΔΟΣ",
    "it's",
    "42",
]


def applicants(count, seed=0):
    """Text and numbers, with gaps in both, and whether each row defaulted."""
    rng = np.random.default_rng(seed)
    home, job = rng.choice(5, count, p=[0.4, 0.3, 0.2, 0.07, 0.03]), rng.choice(3, count)
    income, age = rng.normal(100, 30, count).round(1), rng.integers(18, 70, count)
    risk = (home == 0) + 0.7 * (job == 1) - (income - 100) / 30 + rng.normal(0, 0.5, count)
    table = pd.DataFrame(
        {
            "Home": np.array(HOMES, object)[home],
            "Job type": np.array(JOBS, object)[job],
            "Income": income.astype(np.float32),
            "Age": age.astype(np.float32),
        }
    ).astype({"Home": object, "Job type": object})
    for column in ("Home", "Income"):
        table.loc[rng.random(count) < 0.1, column] = np.nan
    return table, (risk > 0.6).astype(int)


def reviews(count, seed=0):
    rng = np.random.default_rng(seed)
    marks = [" ", " ", " ", ", ", ". ", "\n"]
    texts = [
        "".join(word + rng.choice(marks) for word in rng.choice(WORDS, rng.integers(0, 30)))
        for _ in range(count)
    ]
    labels = [t.count("good") + t.count("Great") > t.count("bad") + t.count("dull") for t in texts]
    return np.array(texts, object), np.array(labels, int)


def exported(pipeline, rows, labels, **arguments):
    with warnings.catch_warnings(action="ignore"):
        pipeline.fit(rows, labels)
        return to_onnx(pipeline, None if "initial_types" in arguments else rows[:1], **arguments)
