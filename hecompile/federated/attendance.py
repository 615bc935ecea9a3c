"""A member's connection to a coordinator's relay."""

import time
from collections.abc import Callable
from contextlib import closing

from hecompile.common.disk import Bytes, PathLike
from hecompile.common.extras import needing
from hecompile.errors import ServiceError
from hecompile.federated import letters
from hecompile.federated.letters import Letter
from hecompile.federated.members import Identity
from hecompile.federated.polling import RoundError
from hecompile.runtime.http import protocol

with needing("parties"):
    from hecompile.runtime.http.channel import Channel, Reply, reason_in

_SECONDS_BETWEEN_TRIES = 0.1


def attend(
    url: str,
    name: str,
    identity: Identity,
    answer: Callable[[Bytes], bytes],
    is_done: Callable[[], bool],
    *,
    timeout: float = 600,
    token: str | None = None,
    ca_certificate: PathLike | None = None,
    allow_http: bool = False,
) -> None:
    """Answer each request once, until `is_done`. A reply that is lost is sent again as it was.

    The coordinator may take `timeout` seconds to start, or to be reached again.
    """
    wait = max(timeout, 2 * letters.LONGEST_WAIT_SECONDS) if timeout > 0 else timeout
    channel = Channel(url, protocol.authorization(token), ca_certificate, allow_http, wait)
    with closing(channel):
        calls, number = _Calls(channel, name, identity, timeout), 0
        while not is_done():
            reply = calls.signed("GET", number)
            if reply.status == letters.NOTHING_YET:
                continue
            number, request = channel.as_file(Letter, reply.content).contents()
            letter = Letter.holding(number, answer(request))
            try:
                calls.signed("PUT", number, letter)
            except (ServiceError, RoundError):
                if not is_done():
                    raise


class _Calls:
    """Signed calls, tried again while the coordinator is out of reach."""

    def __init__(self, channel: Channel, name: str, identity: Identity, timeout: float) -> None:
        self._channel, self._name, self._identity, self._timeout = channel, name, identity, timeout
        self._session = b""

    def signed(self, method: str, number: int, letter: Letter | None = None) -> Reply:
        deadline, url = time.monotonic() + self._timeout, self._channel.url
        ended = ""
        while True:
            try:
                reply = self._try(method, number, letter)
            except ServiceError as error:
                cause = error.__cause__ or error
                problem = f"no answer from {url} for {self._timeout:g} s: {cause}{ended}"
            else:
                if reply.status in (200, 204):
                    return reply
                problem = f"{url} answered {reply.status}: {reason_in(reply.content)}"
                if reply.status == letters.OVER and number:
                    raise RoundError(f"the round is over: {reason_in(reply.content)}")
                if reply.status == letters.OVER:  # The next round's coordinator may follow.
                    ended = "; a round there had just ended"
                elif reply.status != protocol.BUSY:
                    raise ServiceError(problem)
            if time.monotonic() > deadline:
                raise ServiceError(problem)
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def _try(self, method: str, number: int, letter: Letter | None) -> Reply:
        if not number:
            if (reply := self._channel.exchange("GET", letters.SESSION_ROUTE)).status != 200:
                return reply
            self._session = bytes(reply.content)
        signature = self._identity.sign(
            letters.call_digest(self._session, method, self._name, number)
        )
        route = letters.LETTER_ROUTE.format(name=self._name, number=number)
        return self._channel.exchange(method, f"{route}?signature={signature.hex()}", letter)
