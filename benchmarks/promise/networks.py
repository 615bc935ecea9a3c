"""Small PyTorch networks. Each function takes training rows and targets, and gives a model."""

import io
from itertools import pairwise

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

_BATCH = 64


class Formula(nn.Module):
    """`function(x, *parts)`, as a module that owns the parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _tensor(values):
    return torch.tensor(np.asarray(values, np.int64 if values.dtype.kind == "i" else np.float32))


def _standardizer(x):
    mean, spread = _tensor(x.mean(axis=0)), _tensor(x.std(axis=0))
    return Formula(lambda values: (values - mean) / spread)


def _dense(activation, *widths):
    layers = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return nn.Sequential(*(m for layer in layers[:-1] for m in (layer, activation())), layers[-1])


def _trained(network, loss, x, y, steps, ending=None):
    rows, targets = _tensor(x), _tensor(y)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    for _ in range(steps):
        batch = torch.randint(len(rows), (_BATCH,))
        optimizer.zero_grad()
        loss(network(rows[batch]), targets[batch]).backward()
        optimizer.step()
    file, whole = io.BytesIO(), nn.Sequential(network, ending or nn.Identity()).eval()
    names = {"input_names": ["x"], "output_names": ["y"]}
    batched = {name: {0: "rows"} for name in "xy"}
    torch.onnx.export(whole, (rows[:1],), file, **names, dynamic_axes=batched, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def overfitted_cnn(x, y):
    """It learns its few rows by heart, so calibration rows make it look surer than it is."""
    first = (nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Flatten())
    network = nn.Sequential(*first, _dense(nn.ReLU, 288, 32, 10))
    return _trained(network, functional.cross_entropy, x, y, 1200, nn.Softmax(1))


def pooling_cnn(x, y):
    first = (nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    network = nn.Sequential(*first, nn.Linear(216, 10))
    return _trained(network, functional.cross_entropy, x, y, 400, nn.LogSoftmax(1))


def best_three(x, y):
    network = nn.Sequential(Formula(lambda pixels: pixels / 16), _dense(nn.SiLU, 64, 32, 10))
    ending = Formula(lambda scores: scores.topk(3).indices)
    return _trained(network, functional.cross_entropy, x, y, 400, ending)


def u_net(x, y):
    def forward(image, first, down, up, last):
        skip = first(image)
        return last(torch.cat([skip, up(down(skip))], dim=1))

    parts = (
        nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU()),
        nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.ReLU()),
        nn.ConvTranspose2d(6, 4, 2, stride=2),
        nn.Conv2d(8, 1, 3, padding=1),
    )
    loss = functional.binary_cross_entropy_with_logits
    return _trained(Formula(forward, *parts), loss, x, y, 400, nn.Sigmoid())


def denoiser(x, y):
    noise = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ELU(), nn.Conv2d(6, 1, 3, padding=1))
    network = Formula(lambda image, noise: image - noise(image), noise)
    return _trained(network, functional.mse_loss, x, y, 300)


def convolutional_forecaster(x, y):
    layers = (nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3, dilation=2), nn.ReLU())
    change = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 4))
    network = Formula(lambda x, change: x[:, -1:] + change((x - x[:, -1:])[:, None]), change)
    return _trained(network, functional.mse_loss, x, y, 500)


def recurrent_forecaster(x, y):
    mean, spread = float(x.mean()), float(x.std())

    def forward(series, cell, last):
        states = cell(((series[:, -4:] - mean) / spread)[..., None])[0]
        return mean + spread * last(states[:, -1])

    network = Formula(forward, nn.GRU(1, 8, batch_first=True), nn.Linear(8, 1))
    return _trained(network, functional.mse_loss, x, y[:, None], 500)


def anomaly_score(x, y):
    def forward(rows, standardize, autoencoder):
        values = standardize(rows)
        return ((autoencoder(values) - values) ** 2).mean(dim=1, keepdim=True)

    network = Formula(forward, _standardizer(x), _dense(nn.Tanh, x.shape[1], 6, x.shape[1]))
    return _trained(network, lambda score, _: score.mean(), x, y, 500)


def several_labels(x, y):
    network = nn.Sequential(_standardizer(x), _dense(nn.LeakyReLU, x.shape[1], 24, y.shape[1]))
    return _trained(network, functional.binary_cross_entropy_with_logits, x, y, 600, nn.Sigmoid())


def residual_logits(x, y):
    block = Formula(lambda h, inner: h + inner(h), _dense(nn.GELU, 16, 24, 16))
    network = nn.Sequential(_standardizer(x), nn.Linear(x.shape[1], 16), block, nn.Linear(16, 7))
    return _trained(network, functional.cross_entropy, x, y, 300)


def count_rate(x, y):
    network = nn.Sequential(_standardizer(x), _dense(nn.ReLU, x.shape[1], 24, 12, 1))
    return _trained(network, functional.poisson_nll_loss, x, y[:, None], 600, Formula(torch.exp))


def mixed_scales(x, y):
    mean, spread = _tensor(y.mean(axis=0)), _tensor(y.std(axis=0))
    network = nn.Sequential(_standardizer(x), _dense(nn.ReLU, x.shape[1], 24, y.shape[1]))
    standard = (y - y.mean(axis=0)) / y.std(axis=0)
    ending = Formula(lambda values: values * spread + mean)
    return _trained(network, functional.mse_loss, x, standard, 500, ending)
