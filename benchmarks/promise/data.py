"""Real data that comes with scikit-learn, statsmodels and the CryptoNets example."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import datasets as learn
from statsmodels import datasets as stats

from benchmarks.measure import ROOT


def table(source, targets, dropped=()):
    frame = source.load_pandas().data
    return frame.drop(columns=[*targets, *dropped]).to_numpy(), frame[targets].to_numpy().squeeze()


def poor_health():
    """RAND's health insurance experiment, in which 1.5% rate their health as poor."""
    x, y = table(stats.randhie, ["hlthp"], ["hlthg", "hlthf"])
    return x, y.astype(int)


def health_flags():
    x, y = table(stats.randhie, ["hlthg", "hlthf", "hlthp", "physlm"])
    return x, y > 0.5


def doctor_visits():
    """The median is 1, and the largest 77."""
    return table(stats.randhie, ["mdvis"])


def marriage_rating():
    """Fair's survey: five ratings, of which the lowest has 1.6%."""
    x, y = table(stats.fair, ["rate_marriage"])
    return x, y.astype(int)


def affairs():
    x, y = table(stats.fair, ["affairs"])
    return x, (y > 0).astype(int)


def party():
    """The American National Election Studies of 1996: seven leanings, one of them of 4%."""
    x, y = table(stats.anes96, ["PID"], ["vote", "logpopul"])
    return x, y.astype(int)


def economy():
    """A product in the thousands, beside two rates in the hundredths."""
    x, y = table(stats.macrodata, ["realgdp", "tbilrate", "unemp"])
    return x, y * [1, 0.01, 0.01]


def tumours():
    return learn.load_breast_cancer(return_X_y=True)


def tumour_extremes():
    """The worst area, near 900, smoothness, near 0.1, and fractal dimension, from the means."""
    x = tumours()[0]
    return x[:, :20], x[:, [23, 24, 29]]


def tumour_area():
    x, y = tumour_extremes()
    return x, y[:, 0]


def diabetes():
    return learn.load_diabetes(return_X_y=True, scaled=False)


def wine():
    return learn.load_wine(return_X_y=True)


def digits():
    return learn.load_digits(return_X_y=True)


def _windows(series, past, future):
    windows = sliding_window_view(series, past + future, axis=-1).reshape(-1, past + future)
    windows = windows[np.isfinite(windows).all(axis=1)]
    return windows[:, :past], windows[:, past:].squeeze()


def carbon_dioxide():
    """Next week's reading at Mauna Loa, near 340 ppm, from the last eight."""
    return _windows(stats.co2.load_pandas().data["co2"].to_numpy(), 8, 1)


def fertility():
    """A country's next four years, from its last twelve."""
    return _windows(stats.fertility.load_pandas().data.iloc[:, 4:].to_numpy(float), 12, 4)


@cache
def mnist():
    """At half the resolution, `[rows, 1, 14, 14]`."""
    parts = [np.load(ROOT / f"examples/cryptonets/mnist_{part}.npz") for part in ("train", "test")]
    x, y = (np.concatenate([part[key] for part in parts]) for key in "xy")
    return x.reshape(-1, 1, 14, 2, 14, 2).mean(axis=(3, 5)) / 255, y.astype(int)


def rare_digit():
    """All ten digits, but only one in ten of the eights."""
    x, y = mnist()
    kept = (y != 8) | (np.arange(len(y)) % 10 == 0)
    return x[kept].reshape(-1, 196), y[kept]


def _patches(size, count):
    """Grey squares of scikit-learn's two photographs."""
    photos = np.mean(learn.load_sample_images().images, axis=-1) / 255
    squares = sliding_window_view(photos, (size, size), axis=(1, 2))
    rng = np.random.default_rng(0)
    return squares[tuple(rng.integers(length, size=count) for length in squares.shape[:3])][:, None]


def ink_on_photographs():
    """A digit on a patch of a photograph, and which pixels are ink."""
    ink = mnist()[0][:2000, :, 1:13, 1:13]
    return np.maximum(0.7 * _patches(12, len(ink)), ink), ink > 0.4


def noisy_photographs():
    clean = _patches(8, 3000)
    return clean + np.random.default_rng(1).normal(0, 0.05, clean.shape), clean
