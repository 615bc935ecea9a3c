"""Members of an average in one process, behind a wire that a test can tamper with."""

import numpy as np

from hecompile.federated.averaging import records
from hecompile.federated.averaging.coordinator import coordinate
from hecompile.federated.averaging.member import Member
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.averaging.update import Update
from hecompile.federated.journal import Journal
from hecompile.federated.members import Identity
from hecompile.federated.messages import decode, encode

NAMES = ["a", "b", "c", "d", "e"]


def updates(count=5, size=1500, seed=0):
    """Of a norm near 0.6."""
    return np.random.default_rng(seed).normal(0, 0.6 / np.sqrt(size), (count, size))


class Round:
    """`wire(member, request)` returns the reply's record or bytes, or `None` for no reply."""

    def __init__(self, values=None, kinds=None, **rules):
        self.values = updates() if values is None else values
        self.rules = Rules.of(len(NAMES), {"threshold": 3, "clip": 1.0} | rules)
        identities = {name: Identity() for name in NAMES}
        self.keys = {name: identity.public for name, identity in identities.items()}
        self.members = {
            name: (kinds or {}).get(name, Member)(
                name, identity, Journal(), Update.of({"": own}), {*self.keys.values()}, self.rules
            )
            for (name, identity), own in zip(identities.items(), self.values, strict=True)
        }
        self.log = []

    def run(self, wire=lambda member, request: member.reply(request)):
        def exchange(requests, largest):
            replies = {}
            for name, message in requests.items():
                request = decode(message, records.Request)
                if (reply := wire(self.members[name], request)) is not None:
                    self.log.append((name, request, reply))
                    replies[name] = reply if isinstance(reply, bytes) else encode(reply)
                    assert len(replies[name]) < largest
            return replies

        return coordinate(exchange, NAMES, self.rules, self.keys)

    def mean_of(self, names):
        return self.values[[NAMES.index(name) for name in names]].mean(axis=0)

    def replies(self, kind):
        return {name: reply for name, _, reply in self.log if isinstance(reply, kind)}
