"""Decrypting a program's response under a threshold key: members' shares, and their receiver."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes, PathLike
from hecompile.crypto.ring.packed import Packed
from hecompile.crypto.rlwe import wire
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.threshold.decryption import combine, decryption_share
from hecompile.crypto.rlwe.threshold.sharing import KeyShare
from hecompile.errors import FileError, OptionError
from hecompile.federated import parcels
from hecompile.federated.journal import Journal
from hecompile.federated.members import Identity, seal
from hecompile.federated.messages import Record, Signed, decode, digest, encode
from hecompile.federated.programs import CommitteeProgram, KeyShareFile, receiving_secret
from hecompile.runtime.client import Client
from hecompile.runtime.formats.key_and_ciphertext_files import Response, SecretKey
from hecompile.runtime.interface.results import Results
from hecompile.runtime.program import Program


class SealedShare(Record, frozen=True):
    quorum: list[str]
    boxes: list[bytes]
    """For each output of each chunk, sealed to the receiver."""


class Shareholder:
    """A member, with its share of one program's key."""

    def __init__(self, program: CommitteeProgram, identity: Identity, file: KeyShareFile) -> None:
        self.program, self.charter = program, file.charter
        self._identity, self._file = identity, file
        file.require_program(program.file)
        if self.charter.keys.get(self.charter.member) != identity.public:
            raise FileError(f"{file.name} is the share of another identity")

    @classmethod
    def load(cls, program: Program | PathLike, identity: PathLike, share: PathLike) -> Self:
        return cls(CommitteeProgram(program), Identity.load(identity), KeyShareFile.load(share))

    def key_share(self, journal: Journal) -> KeyShare:
        context, charter = self.program.context, self.charter
        held = parcels.unpacked(context, self._file.array("share").data, 1, context.ring.primes)
        ledger = journal.ledger(self._file.header.key.encode())
        number = list(charter.keys).index(charter.member)
        return KeyShare(number, self.program.terms.threshold, held, ledger)

    def share(
        self, response: Response | PathLike, quorum: Sequence[str], journal: Journal
    ) -> bytes:
        """This member's share, for the receiver alone. Asked again, it gives the same bytes."""
        response, charter, terms = self._checked(response), self.charter, self.program.terms
        names = [name for name in charter.keys if name in quorum]
        if not (len(names) == len(quorum) == terms.threshold and charter.member in names):
            raise OptionError(
                f"a quorum is {terms.threshold} of {', '.join(charter.keys)}, with {charter.member}"
            )
        numbers, subject = [list(charter.keys).index(name) for name in names], _digest(response)

        def make() -> bytes:
            key, receiver = self.key_share(journal), charter.keys[charter.receiver]
            shares = (
                decryption_share(key, ciphertext.parts[1], numbers, terms.flooding(name))
                for block in response.blocks
                for name, ciphertext in self.ciphertexts(block)
            )
            sealed = SealedShare(names, [seal(receiver, parcels.packed(s)) for s in shares])
            return encode(Signed.by(self._identity, charter.member, subject, sealed))

        return journal.once(f"share/{subject.hex()}", ",".join(names).encode(), make)

    def results(self, response: Response | PathLike, shares: Sequence[Bytes]) -> Results:
        """The answers, for the receiver, from the `shares` of a whole quorum."""
        response, context = self._checked(response), self.program.context
        if self.charter.member != self.charter.receiver:
            raise OptionError(f"this key's answers go to {self.charter.receiver} alone")
        boxes = iter(self._boxes(response, shares))

        def opened(block: Arrays) -> Arrays:
            arrays = dict(block)
            for index, (_, ciphertext) in enumerate(self.ciphertexts(block)):
                form = (len(ciphertext), ciphertext.primes)
                parts = (
                    parcels.unpacked(context, self._identity.unseal(b), *form) for b in next(boxes)
                )
                plain = combine(ciphertext.parts[0], parts)
                arrays |= wire.pack(Ciphertext.of(plain, plain * 0)).arrays(str(index))
            return arrays

        secret = SecretKey(self._file.header, [receiving_secret(self.program, self._identity)])
        plain = Response(response.header, map(opened, response.blocks), response.name)
        return Client(self.program.file, secret).results(plain)

    def ciphertexts(self, block: Arrays) -> Iterator[tuple[str, Ciphertext]]:
        """Each output of one chunk of a response."""
        context, ring = self.program.context, self.program.context.ring
        for index, (name, port) in enumerate(self.program.parameters.outputs.items()):
            form = (port.count, ring.degree, ring.basis(port.limbs), ring.degree)
            yield name, wire.unpack(context, Packed.read(block, str(index), *form))

    def _checked(self, given: Response | PathLike) -> Response:
        response = Response.of(given)
        response.require_program(self.program.file)
        response.require_key(self._file.header, self._file.name)
        return response

    def _boxes(self, response: Response, shares: Sequence[Bytes]) -> list[tuple[bytes, ...]]:
        subject, sealed = _digest(response), dict[str, SealedShare]()
        for signed in (decode(share, Signed) for share in shares):
            try:
                sealed[signed.sender] = signed.opened(SealedShare, self.charter.keys, subject)
            except FileError as error:
                raise FileError(
                    f"the share of {signed.sender!r:.42} is not for this response"
                ) from error
        boxes = response.header.chunks * len(self.program.parameters.outputs)
        for name, share in sealed.items():
            if set(share.quorum) != set(sealed) or len(share.boxes) != boxes:
                raise FileError(
                    f"the share of {name} works only with those of {share.quorum}, and "
                    f"{sorted(sealed)} are here"
                )
        if len(sealed) != self.program.terms.threshold:
            raise FileError(f"it takes the shares of {self.program.terms.threshold} members")
        return list(zip(*(share.boxes for share in sealed.values()), strict=True))


def _digest(response: Response) -> bytes:
    header = response.header
    arrays = (
        np.ravel(block[name]).view(np.uint8) for block in response.blocks for name in sorted(block)
    )
    return digest(f"{header.key} {header.rows}".encode(), *(digest(a.data) for a in arrays))
