"""Train CryptoNets on MNIST and export it to ONNX. Needs torch."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

HERE = Path(__file__).parent
BATCH = 64
LARGEST_LOGIT = 10


class CryptoNets(nn.Module):
    """Squares are its only activations, so encryption needs no approximation."""

    def __init__(self) -> None:
        super().__init__()
        self.edges = nn.Conv2d(1, 5, kernel_size=5, stride=2, padding=1)
        self.blur = nn.AvgPool2d(kernel_size=3, stride=1, padding=1)
        self.shapes = nn.Conv2d(5, 50, kernel_size=5, stride=2)
        self.hidden = nn.Linear(50 * 5 * 5, 100)
        self.digits = nn.Linear(100, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.edges(images)
        x = self.blur(self.shapes(self.blur(x * x)))
        x = self.hidden(x.flatten(1))
        return self.digits(x * x)


def read(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(path) as data:
        return torch.tensor(data["x"]) / 255, torch.tensor(data["y"], dtype=torch.long)


def fit(network: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(images, labels), BATCH, shuffle=True
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=4e-3)
    cooling = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for some_images, some_labels in loader:
            nudged = some_images.roll(torch.randint(-1, 2, (2,)).tolist(), dims=(2, 3))
            loss = nn.functional.cross_entropy(network(nudged), some_labels)
            optimizer.zero_grad()
            loss.backward()
            # A square's gradient has no bound.
            nn.utils.clip_grad_norm_(network.parameters(), max_norm=1)
            optimizer.step()
            cooling.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--data", type=Path, default=HERE / "mnist_train.npz")
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    network, (images, labels) = CryptoNets(), read(arguments.data)
    fit(network, images, labels, arguments.epochs)
    with torch.no_grad():
        # The final sigmoid would round large logits to 1, and so lose their order.
        peak = max(network(some).abs().max() for some in images.split(1024))
        network.digits.weight *= LARGEST_LOGIT / peak
        network.digits.bias *= LARGEST_LOGIT / peak
        test_images, test_labels = read(HERE / "mnist_test.npz")
        accuracy = (network(test_images).argmax(1) == test_labels).float().mean()
    print(f"test accuracy {accuracy:.2%}")
    torch.onnx.export(
        nn.Sequential(network, nn.Sigmoid()).eval(),
        (images[:1],),
        arguments.output,
        input_names=["input"],
        dynamic_axes={"input": {0: "batch"}},
        dynamo=False,
    )


if __name__ == "__main__":
    main()
