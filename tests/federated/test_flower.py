"""The Flower strategy and mod, on a grid that hands each message straight to its ClientApp."""

from copy import deepcopy

import numpy as np
import pytest

import hecompile
from hecompile.federated.members import Identity
from tests.support.federated import updates

try:
    from hecompile.federated import flower  # First, since it switches the telemetry off.
except hecompile.ResourceError:
    pytest.skip("needs the extra `flower`", allow_module_level=True)

from flwr import app as flwr
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedAvgM
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity

NODES = range(10, 14)


@pytest.fixture(autouse=True)
def in_a_run():
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def model(values, steps=0):
    arrays = {"w": values[:1400].reshape(14, 100), "b": values[1400:], "steps": np.array([steps])}
    return flwr.ArrayRecord({name: flwr.Array(array) for name, array in arrays.items()})


def flat(record):
    return np.concatenate([record["w"].numpy().ravel(), record["b"].numpy()])


def train(message, context):
    seed = [context.node_id, message.content["config"]["server-round"]]
    arrays = model(flat(message.content["arrays"]) + updates(1, seed=seed)[0], steps=99)
    metrics = flwr.MetricRecord({"num-examples": context.node_id, "loss": float(context.node_id)})
    return flwr.Message(flwr.RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


class Grid:
    def __init__(self, mods=(flower.encrypted_averaging_mod,), settings=lambda node: {}):
        self.app, self.replies = ClientApp(mods=list(mods)), []
        self.app.train()(train)
        self.contexts = {n: flwr.Context(1, n, settings(n), flwr.RecordDict(), {}) for n in NODES}

    def get_node_ids(self):
        return list(NODES)

    def send_and_receive(self, messages, timeout):
        replies = [self.app(deepcopy(m), self.contexts[m.metadata.dst_node_id]) for m in messages]
        self.replies += deepcopy(replies)
        return replies


def start(strategy, grid, rounds=2):
    return strategy.start(grid, model(np.zeros(1500)), rounds)


@pytest.mark.parametrize(("kind", "options"), [(FedAvg, {}), (FedAvgM, {"server_momentum": 0.5})])
def test_a_wrapped_strategy_trains_as_it_does_in_the_clear(kind, options):
    clear = start(kind(fraction_evaluate=0, **options), Grid(mods=[]))
    hidden = start(flower.EncryptedAveraging(kind(fraction_evaluate=0, **options)), grid := Grid())
    np.testing.assert_allclose(flat(hidden.arrays), flat(clear.arrays), rtol=0, atol=1e-7)
    losses = [result.train_metrics_clientapp[2]["loss"] for result in (hidden, clear)]
    assert losses[0] == pytest.approx(losses[1])
    assert {name for r in grid.replies for name in r.content.array_records} == {"hecompile.letter"}


def test_a_client_sends_no_weights_to_a_plain_strategy():
    start(FedAvg(fraction_evaluate=0), grid := Grid(), rounds=1)
    assert len(grid.replies) == 4 and all(reply.has_error() for reply in grid.replies)


def test_a_client_without_the_mod_is_asked_no_more():
    def all_but_one(message, context, call_next):
        if context.node_id == 11:
            return call_next(message, context)
        return flower.encrypted_averaging_mod(message, context, call_next)

    strategy = flower.EncryptedAveraging(FedAvg(fraction_evaluate=0))
    start(strategy, grid := Grid(mods=[all_but_one]))
    assert [outcome.included for outcome in strategy.outcomes.values()] == [["10", "12", "13"]] * 2
    assert [reply.metadata.src_node_id for reply in grid.replies].count(11) == 1


@pytest.mark.parametrize(
    ("options", "fewest"),
    [({}, 3), ({"threshold": 5}, 5), ({"defence": "multi-krum", "attackers": 2}, 7)],
)
def test_the_first_round_waits_for_enough_clients(options, fewest):
    assert flower.EncryptedAveraging(FedAvg(), **options).strategy.min_train_nodes == fewest


def test_bad_rules_are_named_at_once():
    with pytest.raises(hecompile.OptionError, match="needs a clip"):
        flower.EncryptedAveraging(FedAvg(), epsilon=1)


def test_clients_without_the_mod_stop_the_run():
    with pytest.raises(hecompile.OptionError, match="in the clear"):
        start(flower.EncryptedAveraging(FedAvg(fraction_evaluate=0)), Grid(mods=[]))


def test_privacy_covers_all_the_rounds():
    strategy = flower.EncryptedAveraging(FedAvg(fraction_evaluate=0), clip=1.0, epsilon=8)
    start(strategy, Grid())
    counts = {"weights": list(NODES), "clip": 1.0, "epsilon": 8, "rounds": 2}
    assert strategy.outcomes[2].noise == hecompile.federated.average(updates(4), **counts).noise


def test_nodes_with_a_members_file_hold_the_server_to_it(tmp_path):
    lines, members = ["threshold = 3", "[members]"], tmp_path / "members.toml"
    for node in NODES:
        (identity := Identity()).save(tmp_path / f"{node}.key")
        lines.append(f'n{node} = "{identity.public.hex()}"')
    members.write_text("\n".join(lines))

    def settings(node):
        identity = str(tmp_path / f"{node}.key")
        return {flower.MEMBERS_SETTING: str(members), flower.IDENTITY_SETTING: identity}

    for options, rounds in [({"threshold": 2}, []), ({"members": members}, [1, 2])]:
        strategy = flower.EncryptedAveraging(FedAvg(fraction_evaluate=0), **options)
        start(strategy, Grid(settings=settings))
        assert list(strategy.outcomes) == rounds


def test_the_telemetry_is_off():
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
