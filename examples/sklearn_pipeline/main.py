"""From a scikit-learn pipeline, a scaler and a ReLU network, to encrypted predictions."""

import numpy as np
from rich.console import Console
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import hecompile
from hecompile.report.summary import summary


def main() -> tuple[float, float]:
    """The accuracy on encrypted test rows, and the agreement with scikit-learn."""
    rows, labels = load_digits(return_X_y=True)
    train, test, train_labels, test_labels = train_test_split(
        rows.astype(np.float32), labels, test_size=256, random_state=0
    )
    network = MLPClassifier((32,), learning_rate_init=0.01, random_state=0)
    pipeline = make_pipeline(MinMaxScaler(), network).fit(train, train_labels)

    model = to_onnx(pipeline, train[:1])
    program = hecompile.compile(model, calibration=train, batch_size=len(test))
    Console().print(summary(program.report), "")

    # The model has two outputs, so they come back by name.
    predicted = program.predict(test)["output_label"]
    accuracy = np.mean(predicted == test_labels)
    agreement = np.mean(predicted == pipeline.predict(test))
    print(f"right about {accuracy:.2%} of {len(test)} encrypted rows")
    print(f"agrees with scikit-learn on {agreement:.2%}")
    return accuracy, agreement


if __name__ == "__main__":
    main()
