"""The public facts that two parties tell each other before they compute."""

from typing import Annotated, Any, TypeVar

import msgspec

from hecompile.crypto.twoparty.channel import Channel
from hecompile.errors import OptionError, ServiceError

T = TypeVar("T")

PROTOCOL = 1
"""Raised with any change to the messages of training or scoring."""


class _Opening(msgspec.Struct):
    protocol: int
    command: str


class Training(msgspec.Struct):
    has_labels: bool
    columns: Annotated[int, msgspec.Meta(ge=0, le=100_000)]
    settings: dict[str, Any]


class Progress(msgspec.Struct):
    tags: list[str]
    """Of the trees in this party's checkpoint."""
    can_start: bool


class Scoring(msgspec.Struct):
    model: str
    has_labels: bool
    receives: bool


def swap(channel: Channel, ours: T) -> T:
    """The other party's record of the same kind."""
    channel.send(msgspec.json.encode(ours))
    try:
        return msgspec.json.decode(channel.receive_short(), type=type(ours))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ServiceError(f"the other party's message makes no sense: {error}") from error


def greet(channel: Channel, command: str, ours: T) -> T:
    """`swap`, after checking that both run one command of one protocol."""
    theirs = swap(channel, _Opening(PROTOCOL, command))
    if theirs.protocol != PROTOCOL:
        raise ServiceError(
            f"the other party speaks version {theirs.protocol} of the protocol, and this one "
            f"{PROTOCOL}; install the same hecompile on both"
        )
    if theirs.command != command:
        raise OptionError(f"this party runs {command!r}, but the other {theirs.command!r:.20}")
    return swap(channel, ours)
