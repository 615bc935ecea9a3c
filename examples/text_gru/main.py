"""A GRU that reads an encrypted surname letter by letter, and tells which language it is from."""

import argparse
from collections import Counter
from importlib import import_module
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from unicodedata import normalize

import numpy as np
import torch
from rich.console import Console
from torch import nn

import hecompile
from hecompile.report.summary import summary

LOCALES = {"German": "de_DE", "Italian": "it_IT", "Finnish": "fi_FI", "Spanish": "es_ES"}


def tokens(name: str, length: int) -> list[int]:
    """The name's last letters, from 1 up and without accents. A short name is padded with 0."""
    letters = [c for c in normalize("NFD", name.lower()) if c in ascii_lowercase]
    return ([0] * length + [1 + ascii_lowercase.index(c) for c in letters])[-length:]


def surnames(length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The lists that Faker ships, shuffled, without the names that are in several."""
    lists = [
        sorted(set(import_module(f"faker.providers.person.{locale}").Provider.last_names))
        for locale in LOCALES.values()
    ]
    counts = Counter(name for names in lists for name in names)
    table = torch.tensor(
        [
            [*tokens(n, length), label]
            for label, names in enumerate(lists)
            for n in names
            if counts[n] == 1
        ]
    )
    table = table[torch.randperm(len(table))]
    return table[:, :-1], table[:, -1]


class Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = nn.Embedding(1 + len(ascii_lowercase), 12)
        self.gru = nn.GRU(12, 24, batch_first=True)
        self.languages = nn.Linear(24, len(LOCALES))

    def forward(self, names: torch.Tensor) -> torch.Tensor:
        _, state = self.gru(self.letters(names))
        return self.languages(state[0]).softmax(dim=1)


def train(names: torch.Tensor, labels: torch.Tensor) -> Reader:
    reader = Reader()
    optimizer = torch.optim.Adam(reader.parameters(), lr=0.01, weight_decay=1e-3)
    for _ in range(15):
        for batch in torch.randperm(len(names)).split(64):
            optimizer.zero_grad()
            nn.functional.nll_loss(reader(names[batch]).log(), labels[batch]).backward()
            optimizer.step()
    return reader.eval()


def main(secrets: list[str], length: int, tolerance: float) -> tuple[float, float]:
    """The agreement with PyTorch: simulated on unseen names, and encrypted on the `secrets`."""
    torch.manual_seed(0)
    names, labels = surnames(length)
    split = len(names) * 5 // 6
    reader = train(names[:split], labels[:split])

    with TemporaryDirectory() as folder:
        model = Path(folder, "reader.onnx")
        torch.onnx.export(reader, (names[:1],), model, dynamo=False)
        program = hecompile.compile(model, calibration=names[:split].numpy(), tolerance=tolerance)
    Console().print(summary(program.report), "")

    clear = reader(names[split:]).argmax(1).numpy()
    simulated = program.simulate(names[split:].numpy()).argmax(1)
    right = np.mean(clear == labels[split:].numpy())
    print(f"PyTorch is right about {right:.1%} of {len(clear)} unseen names")
    print(f"the simulated circuit agrees with it on {np.mean(simulated == clear):.1%}")

    asked = torch.tensor([tokens(name, length) for name in secrets])
    scores = program.predict(asked.numpy())
    for name, row in zip(secrets, scores, strict=True):
        print(f"{name}, encrypted: {list(LOCALES)[row.argmax()]} ({row.max():.0%})")
    return np.mean(simulated == clear), np.mean(scores.argmax(1) == reader(asked).argmax(1).numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["Brunelleschi"], help="surnames to classify")
    parser.add_argument("--letters", type=int, default=6, help="how many to read, from the end")
    parser.add_argument("--tolerance", type=float, default=0.01)
    arguments = parser.parse_args()
    main(arguments.names, arguments.letters, arguments.tolerance)
