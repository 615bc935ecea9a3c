"""Makes up loan applications with text and gaps, and trains a scikit-learn pipeline on them."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TEXT = ["home", "job", "arrears"]
NUMBERS = ["age", "years employed", "income", "assets", "amount"]
TRAINING_ROWS, NEW_ROWS = 3000, 200


def applications(count, rng):
    """What a lender's export looks like: an id, an outcome, words, numbers and empty cells."""
    age = rng.integers(19, 70, count)
    table = pd.DataFrame(
        {
            "customer": [f"C-{number:05}" for number in range(count)],
            "home": rng.choice(["owner", "rent", "with parents"], count, p=[0.5, 0.3, 0.2]),
            "job": rng.choice(["permanent", "freelance", "part time"], count, p=[0.6, 0.25, 0.15]),
            "arrears": rng.choice(["no", "yes"], count, p=[0.83, 0.17]),
            "age": age,
            "years employed": (rng.beta(1, 3, count) * (age - 18)).round(),
            "income": rng.lognormal(7.8, 0.4, count).round(2),
            "assets": (rng.lognormal(9.5, 1, count) * (rng.random(count) < 0.65)).round(-2),
            "amount": rng.lognormal(9, 0.5, count).round(-1),
        }
    )
    risk = (
        0.3 * table["amount"] / table["income"]
        - 0.08 * table["years employed"]
        - table["assets"] / 50_000
        + 0.7 * (table["home"] != "owner")
        + 1.2 * (table["job"] == "part time")
        + 1.8 * (table["arrears"] == "yes")
    )
    table["outcome"] = np.where(risk + rng.logistic(size=count) > 2.2, "defaulted", "repaid")
    for column, share in {"home": 0.02, "job": 0.02, "income": 0.08, "assets": 0.03}.items():
        table[column] = table[column].mask(rng.random(count) < share)
    return table


def features(table):
    """skl2onnx takes a gap in text only as a string, and numbers best as float32."""
    text = table[TEXT].fillna("").astype(object)
    return pd.concat([text, table[NUMBERS].astype(np.float32)], axis=1)


def trained(table):
    words = make_pipeline(
        SimpleImputer(missing_values="", strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore"),
    )
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    columns = make_column_transformer((words, TEXT), (numbers, NUMBERS))
    return make_pipeline(columns, LogisticRegression()).fit(features(table), table["outcome"])


def main(folder):
    table = applications(TRAINING_ROWS + NEW_ROWS, np.random.default_rng(0))
    history, new = table[:TRAINING_ROWS], table[TRAINING_ROWS:].drop(columns="outcome")
    new.loc[new.index[1], "home"] = "houseboat"  # No training row has it.
    model = to_onnx(trained(history), features(history)[:1])

    folder.mkdir(parents=True, exist_ok=True)
    history.to_csv(folder / "history.csv", index=False)
    new.to_csv(folder / "applicants.csv", index=False)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
