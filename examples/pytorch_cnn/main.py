"""From an ordinary PyTorch CNN, with ReLU and max-pooling, to encrypted predictions."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from rich.console import Console
from torch import nn

import hecompile
from hecompile.report.summary import summary

MNIST = Path(__file__).parents[1] / "cryptonets"


def mnist(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(MNIST / f"mnist_{part}.npz") as data:
        return torch.tensor(data["x"]) / 255, torch.tensor(data["y"], dtype=torch.long)


def train(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 8, kernel_size=5, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * 6 * 6, 48),
        nn.ReLU(),
        nn.Linear(48, 10),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    for _ in range(8):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return network.eval()


def main(count: int, tolerance: float) -> tuple[float, float]:
    """The agreement with PyTorch: simulated on `count` images, and encrypted on four."""
    images, labels = (values[:count] for values in mnist("train"))
    network = train(images, labels)

    with TemporaryDirectory() as folder:
        model = Path(folder, "cnn.onnx")
        torch.onnx.export(network, (images[:1],), model, dynamo=False)
        # The network returns raw logits, so nothing in it says that it is a classifier.
        program = hecompile.compile(
            model, calibration=images.numpy(), task="classification", tolerance=tolerance
        )
    Console().print(summary(program.report), "")

    images, labels = (values[:count] for values in mnist("test"))
    clear = network(images).argmax(1).numpy()
    simulated = program.simulate(images.numpy()).argmax(1)
    print(f"PyTorch is right about {np.mean(clear == labels.numpy()):.2%} of the test images")
    print(f"the simulated circuit agrees with it on {np.mean(simulated == clear):.2%}")
    encrypted = program.predict(images[:4].numpy()).argmax(1)
    print("labels   ", labels[:4].tolist())
    print("encrypted", encrypted.tolist())
    return np.mean(simulated == clear), np.mean(encrypted == clear[:4])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="how many to train and test on")
    parser.add_argument("--tolerance", type=float, default=0.01)
    arguments = parser.parse_args()
    main(arguments.images, arguments.tolerance)
