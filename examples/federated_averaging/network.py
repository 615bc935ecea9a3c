"""A small convolutional network for MNIST, in numpy, with its weights in one flat vector."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CHANNELS = 16
SHAPES = [(25, CHANNELS), (CHANNELS,), (8 * 8 * CHANNELS, 10), (10,)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]


def initial_weights(rng):
    scales = [0.2, 0, 0.01, 0]
    parts = [rng.normal(0, scale, size) for scale, size in zip(scales, SIZES, strict=True)]
    return np.concatenate(parts).astype(np.float32)


def forward(weights, images):
    """A 5x5 convolution, 3x3 max-pooling, ReLU and a dense layer. Also returns the gradient."""
    parts = np.split(weights, np.cumsum(SIZES)[:-1])
    kernel, kernel_bias, dense, dense_bias = map(np.reshape, parts, SHAPES)
    windows = sliding_window_view(images, (5, 5), axis=(1, 2)).reshape(-1, 8, 3, 8, 3, 25)
    patches = windows.transpose(2, 4, 0, 1, 3, 5).reshape(-1, 25)
    responses = (patches @ kernel).reshape(9, -1, CHANNELS)
    peaks = responses.max(axis=0)
    features = np.maximum(peaks + kernel_bias, 0).reshape(len(images), -1)
    scores = features @ dense + dense_bias

    def gradient(labels):
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(labels)), labels] -= 1
        errors /= len(labels)
        at_peaks = ((errors @ dense.T) * (features > 0)).reshape(-1, CHANNELS)
        at_responses = ((responses == peaks) * at_peaks).reshape(-1, CHANNELS)
        slopes = patches.T @ at_responses, at_peaks.sum(0), features.T @ errors, errors.sum(0)
        return np.concatenate([slope.ravel() for slope in slopes])

    return scores, gradient


def train_one_epoch(weights, images, labels, rate, rng):
    """Stochastic gradient descent with momentum, on randomly distorted images."""
    weights, velocity = weights.copy(), np.zeros_like(weights)
    for batch in np.array_split(rng.permutation(len(images)), len(images) // 20):
        _, gradient = forward(weights, distorted(images[batch], rng))
        velocity = 0.9 * velocity + gradient(labels[batch])
        weights -= rate * velocity
    return weights


def distorted(images, rng):
    """Each image slightly turned, stretched and shifted, which makes a few images go further."""
    count, centred = len(images), np.indices((28, 28)).reshape(2, -1) - 13.5
    maps = np.eye(2) + rng.normal(0, 0.08, (count, 2, 2))
    places = np.rint(maps @ centred + rng.normal(13.5, 0.7, (count, 2, 1))).clip(0, 27).astype(int)
    return images[np.arange(count)[:, None], places[:, 0], places[:, 1]].reshape(images.shape)


def accuracy(weights, images, labels):
    scores = [forward(weights, part)[0] for part in np.array_split(images, 32)]
    return float(np.mean(np.concatenate(scores).argmax(axis=1) == labels))
