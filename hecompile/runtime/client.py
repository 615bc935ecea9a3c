"""The data owner's side: keys, encryption and decryption."""

import itertools
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from hecompile.common import disk
from hecompile.common.arrays import Arrays, Values
from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.errors import FileError, InputError, OptionError
from hecompile.runtime import key_folder
from hecompile.runtime.formats import notes
from hecompile.runtime.formats.key_and_ciphertext_files import (
    EvaluationKey,
    PublicKey,
    Request,
    Response,
    SecretKey,
)
from hecompile.runtime.formats.program_files import ClientProgram
from hecompile.runtime.formats.stored_file import Header, StoredFile, read_only
from hecompile.runtime.interface.results import Causes, Flags, Outputs, Results, gathered
from hecompile.runtime.interface.rows import Rows, Screened, count, name_rows
from hecompile.runtime.isolation import bystanders
from hecompile.runtime.key_folder import EVALUATION_KEY, PUBLIC_KEY, SECRET_KEY
from hecompile.runtime.schemes.protocol import NEEDS_CONNECTION, Encryptor, KeyHolder

_KEY_BYTES_IN_MEMORY = 256 << 20


def chunks_of(screened: Screened, size: int) -> Iterator[Arrays]:
    """`size` rows at a time, with a stand-in for each bad row."""
    for slab in screened.slabs(size):
        for start in range(0, count(slab), size):
            yield {name: array[start : start + size] for name, array in slab.items()}


class Client:
    """Encrypts rows and decrypts answers. With only a public key, it encrypts."""

    def __init__(self, program: ClientProgram, key: SecretKey | PublicKey | None = None) -> None:
        self.program = program
        if key is None:
            ids = (program.header.program, secrets.token_hex(16))
            header = Header(SecretKey.kind, *ids, parameters=program.key_parameters)
            key = SecretKey(header, [read_only(program.client_scheme.make_secret())])
        key.require_program(program)
        self._key = key
        self._evaluation_file: Path | None = None

    @classmethod
    def load(cls, path: PathLike, key: SecretKey | PublicKey | PathLike | None = None) -> Self:
        """The client of the client.hec at `path`. Without `key`, it makes fresh keys.

        `key` is a secret or a public key, its file, or a folder of keys.
        """
        program = ClientProgram.load(path)
        if program.is_interactive:
            raise OptionError(NEEDS_CONNECTION)
        if key is None or isinstance(key, StoredFile):
            return cls(program, key)
        if Path(key).is_dir():
            return cls.with_keys(program, next(key_folder.fitting(Path(key), program), key))
        is_public = StoredFile.kind_at(key) == PublicKey.kind
        return cls(program, PublicKey.load(key) if is_public else SecretKey.load(key))

    @classmethod
    def with_keys(cls, program: ClientProgram, folder: PathLike) -> Self:
        """A client with the keys that `save_keys` wrote to `folder`."""
        client = cls(program, SecretKey.load(Path(folder, SECRET_KEY)))
        client._evaluation_file = Path(folder, EVALUATION_KEY)
        return client

    def for_program(self, program: ClientProgram) -> Self:
        """A client with the same keys, for another program with the same parameters."""
        client = type(self)(program, self._key)
        client._evaluation_file = self._evaluation_file
        if "evaluation_key" in vars(self):
            client.evaluation_key = self.evaluation_key
        return client

    @property
    def secret_key(self) -> SecretKey:
        if not isinstance(self._key, SecretKey):
            raise FileError(
                f"{self._key.name} is a public key, which only encrypts; use {SECRET_KEY}"
            )
        return self._key

    @cached_property
    def evaluation_key(self) -> EvaluationKey:
        """What the server needs, made once. A large one is kept in a scratch file."""
        if self._evaluation_file and self._evaluation_file.exists():
            stored = EvaluationKey.load(self._evaluation_file)
            stored.require_key(self._key.header, self._key.name)
            return stored
        fresh = self._fresh_evaluation_key()
        blocks, held, size = iter(fresh.blocks), [], 0
        for block in blocks:
            held.append(block)
            size += sum(array.nbytes for array in block.values())
            if size > _KEY_BYTES_IN_MEMORY:
                return EvaluationKey(fresh.header, itertools.chain(held, blocks)).spooled()
        return EvaluationKey(fresh.header, held)

    def release_evaluation_key(self) -> None:
        """Free the memory of the evaluation key. It is read or made again if it is needed."""
        vars(self).pop("evaluation_key", None)

    @cached_property
    def public_key(self) -> PublicKey:
        """What other owners of data need in order to encrypt for this client."""
        if isinstance(self._key, PublicKey):
            return self._key
        arrays = {**self._holder.public_key(), notes.NOTE_KEY: self._opener.note_key}
        return PublicKey(self._key_header(PublicKey), [read_only(arrays)])

    def save_keys(self, folder: PathLike, public: bool = False) -> None:
        """Write secret.key, evaluation.key and, if asked, public.key: all of them or none."""
        is_made = "evaluation_key" in vars(self) or self._evaluation_file
        evaluation_key = self.evaluation_key if is_made else self._fresh_evaluation_key()
        keys: dict[str, StoredFile] = {EVALUATION_KEY: evaluation_key}
        if public:
            keys[PUBLIC_KEY] = self.public_key
        with disk.creating_folder(folder) as place:
            self.secret_key.save(place / SECRET_KEY)
            try:
                StoredFile.save_together({place / name: key for name, key in keys.items()})
            except BaseException:
                (place / SECRET_KEY).unlink()
                raise
        self._evaluation_file = place.resolve() / EVALUATION_KEY

    def encrypt(self, rows: Rows) -> Request:
        """A request in memory. For a model with several inputs, `rows` may name only some.

        A bad row is set aside, in a way that the server cannot see, and `decrypt` names it.
        """
        request = self.encrypt_lazily(rows)
        return Request(request.header, list(request.blocks))

    def encrypt_lazily(self, rows: Rows) -> Request:
        """A request that can be saved or run once, in the memory of one chunk."""
        return self.encrypt_screened(self.program.screened(rows, partial=True))

    def encrypt_screened(self, screened: Screened) -> Request:
        """A lazy request whose sealed notes tell `decrypt` which rows were set aside."""
        size, rows = self.program.client_scheme.rows_per_chunk, len(screened.bad)
        request = self.encrypt_chunks(chunks_of(screened, size), rows, screened.rows)
        if rows == 1:  # Nothing to note: a lone bad row has been refused.
            return request
        if self._sealer:
            blocks = self._with_notes(request, screened, self._sealer)
            return Request(replace(request.header, notes=1), blocks)
        if screened.bad.any():
            raise InputError(
                f"{screened.message}\n{self._key.name} is of format 1, which cannot set single "
                "rows aside; drop them, or ask for a new public key"
            )
        return request

    def encrypt_chunks(self, chunks: Iterable[Arrays], rows: int, names: Iterable[str]) -> Request:
        """A lazy request for `rows` good rows in all, of the model's inputs `names`."""
        interface, names = self.program.contract.interface, list(names)
        inputs = tuple(step.name for step in interface.head if step.source in names)
        if not inputs:
            raise InputError(f"the model's outputs do not depend on {names}")
        ids = (self.program.header.program, self._key.header.key)
        header = Header(Request.kind, *ids, rows, self.program.client_scheme.rows_per_chunk, inputs)
        blocks = (
            read_only(self._encryptor.encrypt(name, values[name]))
            for values in map(interface.encode, _tracked(chunks, "Encrypting", header))
            for name in inputs
        )
        return Request(header, blocks)

    def decrypt(self, response: Response | PathLike) -> Outputs:
        """What the model returns. Raises `DivergenceError` if some rows have no answer."""
        return self.results(response).checked()

    def results(self, response: Response | PathLike) -> Results:
        """What the model returns, with the rows that have no answer marked and not raised."""
        response, opened = Response.of(response), list[list[notes.Note]]()
        header = response.header
        values = gathered(self.circuit_outputs(response, opened), header.rows)
        rejected, rejection = _rejections(opened, header)
        unclear = bystanders(values, rejected, header.rows_per_chunk)
        causes = Causes(rejected, rejection, unclear, "send them again in smaller groups")
        interface = self.program.contract.interface
        return Results(interface, [values], header.rows, causes, header.program)

    def circuit_outputs(
        self, response: Response, opened: list[list[notes.Note]] | None = None
    ) -> Iterator[Values]:
        """Decrypt chunk by chunk. Each chunk's notes are appended to `opened`."""
        response.require_program(self.program)
        response.require_key(self.secret_key.header, self.secret_key.name)
        header = response.header
        blocks = _tracked(response.blocks, "Decrypting", header)
        for block, rows in zip(blocks, header.chunk_rows(), strict=False):
            if opened is not None:
                opened.append([self._opener.open(block, n, rows) for n in range(header.notes)])
            yield self.program.contract.decode(self._holder.decrypt(block, rows))

    @cached_property
    def _holder(self) -> KeyHolder:
        return self.program.client_scheme.key_holder(self.secret_key.arrays)

    @cached_property
    def _encryptor(self) -> Encryptor:
        if isinstance(self._key, SecretKey):
            return self._holder
        return self.program.client_scheme.public_encryptor(self._key.arrays)

    @cached_property
    def _opener(self) -> notes.Opener:
        return notes.Opener(self.secret_key.arrays)

    @cached_property
    def _sealer(self) -> notes.Sealer | None:
        """None with a public key of format 1."""
        if isinstance(self._key, SecretKey):
            return notes.Sealer(self._opener.note_key)
        arrays = self._key.arrays
        if notes.NOTE_KEY in arrays or self._key.header.parameters:
            return notes.Sealer(arrays.get(notes.NOTE_KEY, np.empty(0)))
        return None

    def _key_header(self, kind: type[StoredFile]) -> Header:
        return replace(self._key.header, kind=kind.kind)

    def _fresh_evaluation_key(self) -> EvaluationKey:
        arrays = track(self._holder.evaluation_key(), "Making keys")
        blocks = (read_only(dict([array])) for array in arrays)
        return EvaluationKey(self._key_header(EvaluationKey), blocks)

    def _with_notes(
        self, request: Request, screened: Screened, sealer: notes.Sealer
    ) -> Iterator[Arrays]:
        reason = screened.message
        # The message quotes values, which another owner of data does not mean to show.
        is_private = isinstance(self._key, PublicKey) and reason
        if is_private or len(reason.encode()) > notes.REASON_BYTES:
            subject = f"input {' or '.join(map(repr, screened.rows))}"
            reason = _rejection_in_general(subject, screened.bad)
        size, width = request.header.rows_per_chunk, len(request.header.inputs)

        def noted(block: Arrays, number: int) -> Arrays:
            if number % width:
                return block
            start = number // width * size
            note = notes.Note(screened.bad[start : start + size], None if start else reason)
            return {**block, notes.NOTE: sealer.seal(note)}

        # A loop's variable would hold each block while the next is being made.
        return map(noted, request.blocks, itertools.count())


def _tracked(chunks: Iterable[Arrays], label: str, header: Header) -> Iterable[Arrays]:
    """A lone chunk reports no progress: it is quick, and may be one step of a caller's many."""
    return track(chunks, label, header.chunks) if header.chunks > 1 else chunks


def _rejections(opened: list[list[notes.Note]], header: Header) -> tuple[Flags, str]:
    """The rows that any owner set aside, and the owners' reasons."""
    rejected, lines = np.zeros(header.rows, bool), []
    for of_one_owner in zip(*opened, strict=True):
        flags = np.concatenate([note.rejected for note in of_one_owner])
        if flags.any():
            lines.append(of_one_owner[0].reason or _rejection_in_general("the input", flags))
            rejected |= flags
    return rejected, "\n".join(lines)


def _rejection_in_general(subject: str, rejected: Flags) -> str:
    return (
        f"{subject} was missing, or not among the values that the program accepts, when it was "
        f"encrypted (`encrypt` said which), in {name_rows(rejected)}"
    )
