"""Encrypted, screened averaging for an app on Flower's Message API, in two lines:

    strategy = EncryptedAveraging(FedAvg())               # in the ServerApp
    app = ClientApp(mods=[encrypted_averaging_mod])       # in the ClientApp

Flower's telemetry is switched off on import, unless FLWR_TELEMETRY_ENABLED is set.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes, PathLike
from hecompile.common.extras import needing
from hecompile.errors import Error, InputError, OptionError
from hecompile.federated.averaging import records
from hecompile.federated.averaging.coordinator import Outcome, coordinate
from hecompile.federated.averaging.member import Attempt, Member
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.averaging.update import Update, shaped_like
from hecompile.federated.journal import Journal
from hecompile.federated.members import MOST_MEMBERS, Identity, Members
from hecompile.federated.messages import Declined, encode
from hecompile.federated.polling import RoundError, log

_TELEMETRY = os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

with needing("flower"):
    from flwr import app as flwr
    from flwr.clientapp.typing import ClientAppCallable
    from flwr.common.constant import ErrorCode
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import Result, Strategy
    from flwr.supercore import telemetry

telemetry.FLWR_TELEMETRY_ENABLED = _TELEMETRY  # Flower may have read the variable already.

MEMBERS_SETTING, IDENTITY_SETTING = "hecompile-members", "hecompile-identity"
"""In a node's configuration: the paths of its members file and its secret key."""

_LETTER, _ORDERS, _STATE = "hecompile.letter", "hecompile.orders", "hecompile.state"
_IN_THE_CLEAR = "sent its weights in the clear, for want of mods=[encrypted_averaging_mod]"


class EncryptedAveraging(Strategy):  # type: ignore[misc]
    """Wraps a strategy, which then sees each client's metrics, and the mean as its arrays.

    `options` are those of `federated.average`. With `members`, the rules are that file's.
    """

    def __init__(self, strategy: Strategy, members: PathLike | None = None, **options: Any) -> None:
        if not isinstance(strategy, Strategy):
            raise OptionError("wrap a strategy from flwr.serverapp.strategy, such as FedAvg()")
        if members is not None and options:
            raise OptionError("with a members file, the rules belong in its table [average]")
        self.strategy, self._options = strategy, options
        self._filed = None if members is None else Rules.of_file(Members.load(members))
        self.outcomes: dict[int, Outcome] = {}
        """Who was included and rejected in each round that gave a mean. They hold no mean."""
        self._timeout, self._unprotected = 3600.0, set[int]()
        fewest = self._filed.fewest_members if self._filed else _fewest_clients(options)
        for least in ("min_train_nodes", "min_available_nodes"):  # Flower's own default is 2.
            if hasattr(strategy, least):
                setattr(strategy, least, max(getattr(strategy, least), fewest))

    def start(
        self,
        grid: Grid,
        initial_arrays: flwr.ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *more: Any,
        **named: Any,
    ) -> Result:
        self._timeout = timeout
        if self._options.get("epsilon") is not None:
            self._options.setdefault("rounds", num_rounds)
        return super().start(grid, initial_arrays, num_rounds, timeout, *more, **named)

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: flwr.ArrayRecord, config: flwr.ConfigRecord, grid: Grid
    ) -> Iterable[flwr.Message]:
        sampled = self.strategy.configure_train(server_round, arrays, config, grid)
        messages = [m for m in sampled if m.metadata.dst_node_id not in self._unprotected]
        self._grid, self._arrays = grid, arrays
        self._types = {m.metadata.dst_node_id: m.metadata.message_type for m in messages}
        if messages:
            self._rules = self._filed or Rules.of(len(messages), self._options)
            self._rules.check_size(sum(array.size for array in _trained(arrays).values()))
        weight_key = getattr(self.strategy, "weighted_by_key", "num-examples")
        orders = flwr.ConfigRecord({"weight": weight_key})
        for message in messages:
            invite = _letter(encode(records.Invite(self._rules)))
            message.content = flwr.RecordDict({**message.content, _LETTER: invite, _ORDERS: orders})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[flwr.Message]
    ) -> tuple[flwr.ArrayRecord | None, flwr.MetricRecord | None]:
        if not self._types:
            return None, None
        trained = {str(reply.metadata.src_node_id): reply for reply in replies}
        for name, reply in trained.items():
            if reply.has_content() and _LETTER not in reply.content:
                log.warning("client %s %s; it is asked no more", name, _IN_THE_CLEAR)
                self._unprotected.add(int(name))
        if self._unprotected >= set(self._types):
            raise OptionError(f"every client {_IN_THE_CLEAR}")
        greetings = [trained.values()]

        def exchange(requests: Mapping[str, bytes], largest: int) -> dict[str, Bytes]:
            """The first request went out with the model."""
            answers = greetings.pop() if greetings else self._send(requests)
            return {str(reply.metadata.src_node_id): _answer(reply) for reply in answers}

        try:
            outcome = coordinate(exchange, list(map(str, sorted(self._types))), self._rules, None)
        except RoundError as error:
            log.warning("round %d leaves the model as it was: %s", server_round, error)
            return None, None
        self.outcomes[server_round] = replace(outcome, mean=np.empty(0))
        mean = _moved(self._arrays, outcome.mean)
        key = getattr(self.strategy, "arrayrecord_key", "arrays")
        included = [trained[name] for name in outcome.included]
        for reply in included:
            reply.content = flwr.RecordDict({**_without_arrays(reply.content), key: mean})
        arrays, metrics = self.strategy.aggregate_train(server_round, included)
        if arrays is not None:  # The strategy's own mean has turned the counters into floats.
            for name in set(self._arrays) - set(_trained(self._arrays)):
                arrays[name] = self._arrays[name]
        return arrays, metrics

    def _send(self, requests: Mapping[str, bytes]) -> Any:
        letters = {request: _letter(request) for request in set(requests.values())}
        messages = [
            flwr.Message(flwr.RecordDict({_LETTER: letters[request]}), node, self._types[node])
            for node, request in zip(map(int, requests), requests.values(), strict=True)
        ]
        return self._grid.send_and_receive(messages, timeout=self._timeout)

    def configure_evaluate(self, *arguments: Any, **named: Any) -> Any:
        return self.strategy.configure_evaluate(*arguments, **named)

    def aggregate_evaluate(self, *arguments: Any, **named: Any) -> Any:
        return self.strategy.aggregate_evaluate(*arguments, **named)


def _fewest_clients(options: dict[str, Any]) -> int:
    """With whom the rules can be met. If no number will do, the rules' own flaw is raised."""
    for clients in range(MOST_MEMBERS):
        with suppress(OptionError):
            return Rules.of(clients, options).fewest_members
    return Rules.of(MOST_MEMBERS, options).fewest_members


def encrypted_averaging_mod(
    message: flwr.Message, context: flwr.Context, call_next: ClientAppCallable
) -> flwr.Message:
    """Keeps trained arrays on the client, and answers the rounds of `EncryptedAveraging`."""
    if message.metadata.message_type.partition(".")[0] != flwr.MessageType.TRAIN:
        return call_next(message, context)
    try:
        if _LETTER not in message.content:
            raise OptionError("this client trains only for a strategy in EncryptedAveraging")
        request, content, update = _opened(message.content[_LETTER]), {}, None
        if _ORDERS in message.content:
            weight_key = message.content[_ORDERS]["weight"]
            own = {k: v for k, v in message.content.items() if k not in (_LETTER, _ORDERS)}
            message.content = flwr.RecordDict(own)
            before = _trained(_only_arrays(message.content))
            if (reply := call_next(message, context)).has_error():
                return reply
            content, update = _without_arrays(reply.content), _update(before, reply, weight_key)
        with _member(context, update) as member:
            content[_LETTER] = _letter(member.answer(request))
    except Error as error:
        failure = flwr.Error(ErrorCode.MOD_FAILED_PRECONDITION, str(error))
        return flwr.Message(failure, reply_to=message)
    return flwr.Message(flwr.RecordDict(content), reply_to=message)


class _State(msgspec.Struct):
    """A node's memory between messages, which Flower keeps on the node."""

    identity: bytes = b""
    journal: bytes = b""
    attempt: Attempt = msgspec.field(default_factory=Attempt)
    values: bytes = b""
    facts: tuple[bytes, float, float] = (b"", 1, 0)


@contextmanager
def _member(context: flwr.Context, fresh: Update | None) -> Iterator[Member]:
    """The node's member, from its state and back into it. A `fresh` update starts a round."""
    state = _State()
    if _STATE in context.state:
        state = msgspec.msgpack.decode(_opened(context.state[_STATE]), type=_State)
    paths = [context.node_config.get(name) for name in (MEMBERS_SETTING, IDENTITY_SETTING)]
    keys, rules = None, None
    if any(paths):
        if not all(paths):
            raise OptionError(f"a node needs both {MEMBERS_SETTING} and {IDENTITY_SETTING}")
        members, identity = Members.load(paths[0]), Identity.load(paths[1])
        keys, rules = set(members.keys.values()), Rules.of_file(members)
        journal = Journal.beside(paths[1])
    else:
        identity = Identity(state.identity)
        journal = Journal.from_bytes(state.journal) if state.journal else Journal()
    update = fresh or Update(np.frombuffer(state.values), *state.facts)
    with closing(journal):
        member = Member(str(context.node_id), identity, journal, update, keys, rules, state.attempt)
        if fresh:
            member.end_attempt()
            member.attempt = Attempt()
        yield member
        kept = (b"", b"") if any(paths) else (identity.secret, journal.to_bytes())
    facts = (update.layout, update.weight, update.norm)
    state = _State(*kept, member.attempt, update.values.tobytes(), facts)
    context.state[_STATE] = _letter(msgspec.msgpack.encode(state))


def _update(before: Arrays, reply: flwr.Message, weight_key: str) -> Update:
    after = _trained(_only_arrays(reply.content))
    if {k: a.shape for k, a in after.items()} != {k: a.shape for k, a in before.items()}:
        raise InputError("the trained arrays have other names or shapes than the model's")
    counts = [m[weight_key] for m in reply.content.metric_records.values() if weight_key in m]
    if not counts or isinstance(counts[0], list):
        raise InputError(f"the reply needs a MetricRecord with the number {weight_key!r}")
    changes = {name: after[name].astype(np.float64) - before[name] for name in before}
    return Update.of(changes, counts[0])


def _trained(record: flwr.ArrayRecord) -> Arrays:
    """The arrays of floats. Counters, such as a batch norm's, are not averaged."""
    arrays = {name: array.numpy() for name, array in record.items()}
    return {name: array for name, array in arrays.items() if array.dtype.kind == "f"}


def _moved(record: flwr.ArrayRecord, change: Any) -> flwr.ArrayRecord:
    before, moved = _trained(record), dict(record)
    for name, step in shaped_like(before, change).items():
        moved[name] = flwr.Array(np.asarray(before[name] + step, before[name].dtype))
    return flwr.ArrayRecord(moved)


def _only_arrays(content: flwr.RecordDict) -> flwr.ArrayRecord:
    if len(found := list(content.array_records.values())) != 1:
        raise InputError(f"a training message holds one ArrayRecord, not {len(found)}")
    return found[0]


def _without_arrays(content: flwr.RecordDict) -> dict[str, Any]:
    return {**content.metric_records, **content.config_records}


def _letter(message: bytes) -> flwr.ArrayRecord:
    """Bytes as an array, since Flower sends those in pieces, whatever their size."""
    return flwr.ArrayRecord({"bytes": flwr.Array("uint8", (len(message),), "bytes", message)})


def _opened(letter: flwr.ArrayRecord) -> bytes:
    is_letter = isinstance(letter, flwr.ArrayRecord) and "bytes" in letter
    return bytes(letter["bytes"].data) if is_letter else b""


def _answer(reply: flwr.Message) -> bytes:
    if reply.has_error():
        return encode(Declined(str(reply.error.reason)))
    return _opened(reply.content.get(_LETTER))
