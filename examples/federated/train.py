"""Federated averaging on MNIST, with a server that adds updates that it cannot read."""

import argparse
import tempfile
from pathlib import Path

import network
import numpy as np
from onnx import TensorProto, helper

import hecompile

DATA = Path(__file__).parents[1] / "cryptonets"
PARTICIPANTS = ("north", "east", "south", "west")
LARGEST_STEP = 1.0
"""Each participant clips its update to this, the range that the program is compiled for."""


def mean_model():
    """The mean of one number from each participant. Each weight of an update is one row."""

    def column(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 1])

    node = helper.make_node("Mean", PARTICIPANTS, ["mean"])
    graph = helper.make_graph([node], "mean", list(map(column, PARTICIPANTS)), [column("mean")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def encrypted_mean(folder):
    """Set up the parties, each from its own files, and return how they average one round."""
    program = hecompile.compile(
        mean_model(),
        input_range=(-LARGEST_STEP, LARGEST_STEP),
        batch_size=sum(network.SIZES),
        task="regression",
        tolerance=1e-4,  # Most updates are tiny beside the range.
        public_key=True,
    )
    program.save(folder)

    key_holder = hecompile.Client.load(folder / "client.hec")
    key_holder.save_keys(folder / "keys", public=True)
    server = hecompile.Server.load(folder / "server.hec", folder / "keys/evaluation.key")
    senders = {
        name: hecompile.Client.load(folder / "client.hec", folder / "keys/public.key")
        for name in PARTICIPANTS
    }

    def mean(updates):
        requests = [senders[name].encrypt({name: update}) for name, update in updates.items()]
        return key_holder.decrypt(server.run(requests)).ravel()

    return mean


def clear_mean(updates):
    return np.mean(list(updates.values()), axis=0)


def federate(mean, rounds):
    """The weights after `rounds` rounds, in each of which every participant trains one epoch."""
    images, labels = mnist("train")
    shares = np.array_split(np.arange(len(images)), len(PARTICIPANTS))
    rng = np.random.default_rng(0)
    weights = network.initial_weights(rng)
    for rate in np.linspace(0.06, 0.01, rounds, dtype=np.float32):
        updates = {}
        for name, share in zip(PARTICIPANTS, shares, strict=True):
            trained = network.train_one_epoch(weights, images[share], labels[share], rate, rng)
            updates[name] = np.clip(trained - weights, -LARGEST_STEP, LARGEST_STEP)
        weights = weights + mean(updates)
    return weights


def mnist(part):
    with np.load(DATA / f"mnist_{part}.npz") as data:
        return data["x"].reshape(-1, 28, 28) / np.float32(255), data["y"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        for name, mean in [("encrypted", encrypted_mean(Path(folder))), ("clear", clear_mean)]:
            score = network.accuracy(federate(mean, rounds), *mnist("test"))
            print(f"{name} updates: {score:.2%} of the test images after {rounds} rounds")


if __name__ == "__main__":
    main()
