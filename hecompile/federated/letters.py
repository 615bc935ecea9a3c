"""What the relay and its members agree on: the routes, and the numbered letters on them."""

from typing import Self

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes
from hecompile.errors import FileError
from hecompile.federated.messages import digest
from hecompile.runtime.formats.stored_file import Header, StoredFile

SESSION_ROUTE = "/v1/committee"
"""Gives a random id. A member signs it, with the method and the path, in each other call."""
LETTER_ROUTE = "/v1/committee/{name}/{number}"
"""GET waits for a request with a higher number. PUT gives the reply to that number."""
NOTHING_YET, OVER = 204, 410
LONGEST_WAIT_SECONDS = 5


def call_digest(session: Bytes, method: str, name: str, number: int) -> bytes:
    return digest(b"call", session, f"{method} {name} {number}".encode())


class Letter(StoredFile):
    """A request, or the reply to it."""

    kind = "committee message"

    @classmethod
    def holding(cls, number: int, message: Bytes) -> Self:
        block: Arrays = {
            "number": np.array([number], np.int64),
            "message": np.frombuffer(message, np.uint8),
        }
        return cls(Header(cls.kind, ""), [block])

    def contents(self) -> tuple[int, memoryview]:
        try:
            (block,) = self.blocks
            return int(block["number"].item()), block["message"].ravel().view(np.uint8).data
        except (KeyError, ValueError, TypeError, OverflowError) as error:
            raise FileError(f"{self.name} holds no message") from error
