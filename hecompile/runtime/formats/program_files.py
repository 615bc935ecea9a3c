"""client.hec and server.hec: the two halves of a compiled program."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError
from hecompile.runtime.formats import container
from hecompile.runtime.formats.key_and_ciphertext_files import Header, Parcel, read_only
from hecompile.runtime.formats.records import Stored, restore, store
from hecompile.runtime.interface.rows import Range
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.report import Report
from hecompile.runtime.schemes.protocol import ClientScheme, ServerScheme, scheme

# Each record takes two blocks: its JSON, then its arrays.
_CONTRACT, _PARAMETERS, _CIRCUIT, _REPORT = range(0, 8, 2)


@dataclass(frozen=True)
class Contract:
    """What a client must know of a program, whatever its scheme."""

    backend: str
    interface: Interface
    ranges: Mapping[str, Range]

    def __post_init__(self) -> None:
        for spec in self.interface.inputs:
            accepted = self.ranges[spec.name]
            for bound in (accepted.low, accepted.high):
                np.broadcast_to(bound, spec.size)


def _blocks(stored: Stored) -> list[Arrays]:
    text = json.dumps(stored.meta, separators=(",", ":")).encode()
    return [{"json": np.frombuffer(text, np.uint8)}, read_only(stored.arrays)]


class Half(Parcel):
    @cached_property
    def contract(self) -> Contract:
        return restore(Contract, self._record(_CONTRACT))

    @cached_property
    def client_scheme(self) -> ClientScheme:
        return scheme(self.contract.backend).load_client(self._record(_PARAMETERS))

    def _record(self, position: int) -> Stored:
        try:
            text, arrays = islice(self.blocks, position, position + 2)
            return Stored(json.loads(text["json"].tobytes()), arrays)
        except (KeyError, ValueError, RecursionError) as error:
            raise FileError(f"{self.name} holds no valid program; compile it again") from error


class ClientHalf(Half):
    """The inputs, the outputs and the encryption parameters. It holds no weights."""

    kind = "client program"


class ServerHalf(Half):
    """The circuit with its weights, after a copy of the client's half for a server to hand out."""

    kind = "server program"

    @classmethod
    def build(cls, contract: Contract, client: Stored, server: Stored) -> Self:
        blocks = [*_blocks(store(contract)), *_blocks(client), *_blocks(server)]
        digest = hashlib.sha256()
        for piece in container.encode({}, blocks):
            digest.update(piece)
        return cls(Header(cls.kind, digest.hexdigest()[:32]), blocks)

    def with_report(self, report: Report) -> Self:
        return type(self)(self.header, [*islice(self.blocks, _REPORT), *_blocks(store(report))])

    @cached_property
    def client_half(self) -> ClientHalf:
        header = Header(ClientHalf.kind, self.header.program)
        return ClientHalf(header, list(islice(self.blocks, _CIRCUIT)))

    @cached_property
    def server_scheme(self) -> ServerScheme:
        return scheme(self.contract.backend).load_server(self._record(_CIRCUIT))

    @cached_property
    def report(self) -> Report:
        return restore(Report, self._record(_REPORT))
