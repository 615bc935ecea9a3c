"""A Flower app that trains on MNIST among 12 clients, with and without encrypted averaging."""

import argparse
import logging
import os
from pathlib import Path

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import network
import numpy as np
import simulation
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from hecompile.federated.flower import EncryptedAveraging, encrypted_averaging_mod

HERE = Path(__file__).resolve().parent
CLIENTS, ATTACKERS = 12, 3
ATTACKS = ("none", "flip", "scale")


def mnist(part):
    with np.load(HERE.parent / f"cryptonets/mnist_{part}.npz") as data:
        return data["x"].reshape(-1, 28, 28) / np.float32(255), data["y"]


def client_app(is_encrypted, attack, rounds):
    app = ClientApp(mods=[encrypted_averaging_mod] if is_encrypted else [])  # the first line

    @app.train()
    def train(message, context):
        client, now = context.node_config["partition-id"], message.content["config"]["server-round"]
        images, labels = (array[client::CLIENTS] for array in mnist("train"))
        cheat = attack if client < ATTACKERS else "none"
        (before,) = message.content["arrays"].to_numpy_ndarrays()
        rate, rng = 0.08 - 0.06 * now / rounds, np.random.default_rng([client, now])
        after = network.train_one_epoch(
            before, images, 9 - labels if cheat == "flip" else labels, rate, rng
        )
        if cheat == "scale":
            after = before - 4 * (after - before)
        metrics = MetricRecord({"num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord([after]), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def simulate(is_encrypted, attack="none", rounds=20):
    """The final model's accuracy on the test images."""
    app, results = ServerApp(), []

    @app.main()
    def main(grid, context):
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
        if is_encrypted:
            rules = {} if attack == "none" else {"defence": "multi-krum", "attackers": ATTACKERS}
            strategy = EncryptedAveraging(strategy, **rules)  # the second line
        start = ArrayRecord([network.initial_weights(np.random.default_rng(0))])
        results.append(strategy.start(grid, start, rounds))

    simulation.run(app, client_app(is_encrypted, attack, rounds), CLIENTS)
    return network.accuracy(*results[0].arrays.to_numpy_ndarrays(), *mnist("test"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--attack", choices=ATTACKS, default="none")
    arguments = parser.parse_args()
    for library in ("flwr", "hecompile"):
        logging.getLogger(library).setLevel(logging.ERROR)
    for name, is_encrypted in [("encrypted", True), ("clear", False)]:
        score = simulate(is_encrypted, arguments.attack, arguments.rounds)
        print(f"{name} updates: {score:.2%} of the test images", flush=True)


if __name__ == "__main__":
    main()
