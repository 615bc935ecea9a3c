"""A coordinator's side of any protocol: asking members, and naming those who fail."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hecompile.common.disk import Bytes
from hecompile.common.text import printable
from hecompile.errors import Error, FileError
from hecompile.federated.messages import Declined, Record, decode, encode

T = TypeVar("T")

Exchange = Callable[[Mapping[str, bytes], int], Mapping[str, Bytes]]
"""Delivers a request to each named member, and returns the replies that came in time.

The second argument is a size in bytes that no honest reply passes.
"""

SHORT_REPLY_BYTES = 1 << 16
_LONGEST_REASON = 300

log = logging.getLogger("hecompile.federated")


class RoundError(Error):
    """The members could not finish. Nothing was opened that should not have been."""

    def __init__(self, message: str, left_out: Mapping[str, str] | None = None) -> None:
        self.left_out = dict(left_out or {})
        """Why each member that was left out was."""
        super().__init__(
            "\n".join([message, *(f"  {n} {why}" for n, why in self.left_out.items())])
        )


class Poll:
    """Asks members one phase after another, and keeps the reason for each one that it gives up."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.left_out = exchange, dict[str, str]()

    def ask(
        self,
        phase: str,
        requests: Mapping[str, Record],
        kind: Any,
        check: Callable[[str, Any], T],
        reply_bytes: int = 0,
    ) -> dict[str, T]:
        """What `check` makes of each reply of `kind`, in the order asked. It raises `FileError`
        for a bad one. `reply_bytes` is the size of the polynomials in a reply."""
        log.info("%s: asking %s", phase, ", ".join(requests))
        distinct = {id(request): request for request in requests.values()}
        encoded = {key: encode(request) for key, request in distinct.items()}
        messages = {name: encoded[id(request)] for name, request in requests.items()}
        replies, good = self._exchange(messages, reply_bytes + SHORT_REPLY_BYTES), {}
        for name in requests:
            if name not in replies:
                self.leave_out(name, f"was late or gone in the phase `{phase}`")
                continue
            try:
                if isinstance(reply := decode(replies[name], kind | Declined), Declined):
                    self.leave_out(name, f"declined in the phase `{phase}`: {reply.reason}")
                else:
                    good[name] = check(name, reply)
            except FileError as error:
                self.leave_out(name, f"sent a bad message in the phase `{phase}`: {error}")
        return good

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = printable(reason[:_LONGEST_REASON])
        log.warning("member %s %s", name, self.left_out[name])

    def failure(self, message: str) -> RoundError:
        return RoundError(message, self.left_out)
