"""Write the breast-cancer data as CSV files, train XGBoost on one of them, and export it.

python examples/tabular/train.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier


def main(folder: Path) -> None:
    data = load_breast_cancer()
    train, test, labels, _ = train_test_split(data.data, data.target, random_state=0)
    folder.mkdir(parents=True, exist_ok=True)
    header = ",".join(data.feature_names)
    for name, rows in ("train.csv", train), ("patients.csv", test):
        np.savetxt(folder / name, rows, "%g", ",", header=header, comments="")

    rows = np.loadtxt(folder / "train.csv", np.float32, delimiter=",", skiprows=1)
    trees = XGBClassifier(n_estimators=50, max_depth=4, n_jobs=1, random_state=0).fit(rows, labels)
    inputs = [("measurements", FloatTensorType([None, rows.shape[1]]))]
    onnx.save(convert_xgboost(trees, initial_types=inputs), folder / "trees.onnx")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
