"""One round of averaging between processes: the coordinator's call, and each member's."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hecompile.common.arrays import Floats
from hecompile.common.disk import Bytes, PathLike
from hecompile.common.text import printable
from hecompile.errors import FileError
from hecompile.federated.averaging import records
from hecompile.federated.averaging.coordinator import Outcome, coordinate
from hecompile.federated.averaging.member import Member
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.averaging.update import Update, shaped_like
from hecompile.federated.journal import Journal
from hecompile.federated.members import Identity, Members, seal
from hecompile.federated.messages import Declined, Record, decode, encode
from hecompile.federated.polling import Poll, RoundError, log


class Mean(Record, frozen=True):
    """The coordinator's last request: the result, sealed to the member."""

    box: memoryview
    rejection: str | None


def coordinate_average(
    members: PathLike, *, on_ready: Callable[[str], None] | None = None, **settings: Any
) -> Outcome:
    """Serve one round to the members in the file `members`, and hand them the mean.

    `on_ready` is given the URL. `settings` are `timeout`, and the `host`, `port`, `token`,
    `certificate` and `private_key` of `Service`.
    """
    from hecompile.federated.relay import Relay

    listed = Members.load(members)
    rules = Rules.of_file(listed)
    with Relay(listed.keys, **settings) as relay:
        if on_ready:
            on_ready(relay.url)
        outcome = coordinate(relay.exchange, list(listed.keys), rules, listed.keys)
        mean = outcome.mean.astype("<f8").tobytes()
        results = {
            name: Mean(memoryview(seal(key, mean)), outcome.rejected.get(name))
            for name, key in listed.keys.items()
            if name not in outcome.left_out
        }
        Poll(relay.exchange).ask("result", results, records.Present, lambda name, reply: reply)
    return outcome


def join_average(
    url: str,
    update: ArrayLike | Mapping[str, ArrayLike],
    *,
    members: PathLike,
    identity: PathLike,
    weight: float = 1,
    **connection: Any,
) -> Any:
    """Take part in one round, and return the mean: an array, or arrays by name, as `update` is.

    `connection` may hold `timeout`, `token`, `ca_certificate` and `allow_http`.
    """
    from hecompile.federated.attendance import attend

    listed, own = Members.load(members), Identity.load(identity)
    name, rules = listed.name_of(own), Rules.of_file(listed)
    named = update if isinstance(update, Mapping) else {"": update}
    arrays = {key: np.asarray(array) for key, array in named.items()}
    flat = Update.of(arrays, weight)
    rules.check_size(len(flat.values))
    with closing(Journal.beside(identity)) as journal:
        member = Member(name, own, journal, flat, set(listed.keys.values()), rules)
        member.check_unspent(rules)
        seat = _Seat(member)
        attend(url, name, own, seat.answer, seat.is_done, **connection)
    if seat.mean is None:
        raise RoundError(f"this member left the round: {seat.refusal}")
    shaped = shaped_like(arrays, seat.mean)
    return shaped if isinstance(update, Mapping) else shaped[""]


class _Seat:
    """A member that waits for the mean, or leaves at its first refusal."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self.mean: Floats | None = None
        self.refusal: str | None = None

    def is_done(self) -> bool:
        return self.mean is not None or self.refusal is not None

    def answer(self, message: Bytes) -> bytes:
        request = decode(message, records.Request | Mean)
        if not isinstance(request, Mean):
            log.info("answering %s", type(request).__name__)
            reply = self._member.reply(request)
            self.refusal = reply.reason if isinstance(reply, Declined) else None
            return encode(reply)
        content = self._member.identity.unseal(request.box)
        if len(content) != self._member.update.values.nbytes:
            raise FileError("the coordinator's mean has the wrong size")
        if request.rejection is not None:
            log.warning("the mean leaves this member out: %s", printable(request.rejection[:200]))
        self.mean = np.frombuffer(content, "<f8").copy()
        return encode(records.Present())
