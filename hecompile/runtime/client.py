"""The data owner's side: keys, encryption and decryption."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.errors import FileError, InputError
from hecompile.runtime.formats.key_and_ciphertext_files import (
    EvaluationKey,
    Header,
    Parcel,
    PublicKey,
    Request,
    Response,
    SecretKey,
    read_only,
)
from hecompile.runtime.formats.program_files import ClientHalf
from hecompile.runtime.interface.results import Outputs, Results
from hecompile.runtime.interface.rows import Rows, arrange, check, count, slabs
from hecompile.runtime.schemes.protocol import Encryptor, KeyHolder

SECRET_KEY, EVALUATION_KEY, PUBLIC_KEY = "secret.key", "evaluation.key", "public.key"
_KEY_BYTES_IN_MEMORY = 256 << 20


class Client:
    """Encrypts rows and decrypts answers. With only a public key, it encrypts."""

    def __init__(self, program: ClientHalf, key: SecretKey | PublicKey | None = None) -> None:
        self.program = program
        if key is None:
            header = Header(SecretKey.kind, program.header.program, secrets.token_hex(16))
            key = SecretKey(header, [read_only(program.client_scheme.make_secret())])
        key.require_program(program)
        self._key = key
        self._evaluation_file: Path | None = None

    @classmethod
    def load(cls, path: PathLike, key: SecretKey | PublicKey | PathLike | None = None) -> Self:
        """The client of the client.hec at `path`. Without `key`, it makes fresh keys.

        `key` is a secret or a public key, its file, or the folder that `save_keys` wrote.
        """
        program = ClientHalf.load(path)
        if key is None or isinstance(key, Parcel):
            return cls(program, key)
        if Path(key).is_dir():
            return cls.with_keys(program, key)
        is_public = Parcel.kind_at(key) == PublicKey.kind
        return cls(program, PublicKey.load(key) if is_public else SecretKey.load(key))

    @classmethod
    def with_keys(cls, program: ClientHalf, folder: PathLike) -> Self:
        client = cls(program, SecretKey.load(Path(folder, SECRET_KEY)))
        client._evaluation_file = Path(folder, EVALUATION_KEY)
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
                return EvaluationKey(fresh.header, chain(held, blocks)).spooled()
        return EvaluationKey(fresh.header, held)

    @cached_property
    def public_key(self) -> PublicKey:
        """What other owners of data need in order to encrypt for this client."""
        if isinstance(self._key, PublicKey):
            return self._key
        return PublicKey(self._header(PublicKey), [read_only(self._holder.public_key())])

    def save_keys(self, folder: PathLike, public: bool = False) -> None:
        """Write secret.key, evaluation.key and, if asked, public.key: all of them or none."""
        is_made = "evaluation_key" in vars(self) or self._evaluation_file
        evaluation_key = self.evaluation_key if is_made else self._fresh_evaluation_key()
        keys: dict[str, Parcel] = {EVALUATION_KEY: evaluation_key}
        if public:
            keys[PUBLIC_KEY] = self.public_key
        with disk.creating_folder(folder) as place:
            self.secret_key.save(place / SECRET_KEY)
            try:
                Parcel.save_together({place / name: key for name, key in keys.items()})
            except BaseException:
                (place / SECRET_KEY).unlink()
                raise
        self._evaluation_file = place.resolve() / EVALUATION_KEY

    def encrypt(self, rows: Rows) -> Request:
        """A request in memory. For a model with several inputs, `rows` may name only some."""
        request = self.encrypt_lazily(rows)
        return Request(request.header, list(request.blocks))

    def encrypt_lazily(self, rows: Rows) -> Request:
        """A request that can be saved or run once, in the memory of one chunk."""
        contract = self.program.contract
        arranged = arrange(rows, contract.interface.inputs, partial=True)
        check(arranged, contract.interface.inputs, contract.ranges)
        inputs = tuple(step.name for step in contract.interface.head if step.source in arranged)
        if not inputs:
            raise InputError(f"the model's outputs do not depend on {list(arranged)}")
        size = self.program.client_scheme.rows_per_chunk
        header = replace(
            self._header(Request), rows=count(arranged), rows_per_chunk=size, inputs=inputs
        )
        return Request(header, self._encrypted(arranged, header))

    def decrypt(self, response: Response | PathLike) -> Outputs:
        """What the model returns. Raises `DivergenceError` if some rows have no answer."""
        return self.results(response).checked()

    def results(self, response: Response | PathLike) -> Results:
        """Like `decrypt`, but rows that diverged are only marked."""
        response = Response.of(response)
        response.require_program(self.program)
        response.require_key(self.secret_key.header, self.secret_key.name)
        header = response.header
        if header.rows_per_chunk != self.program.client_scheme.rows_per_chunk:
            raise FileError(
                f"{response.name} is not split into this program's chunks; run it again"
            )
        chunks = map(self._holder.decrypt, response.blocks, header.chunk_rows())
        progress = track(chunks, "Decrypting", header.chunks)
        return Results(self.program.contract.interface, progress, header.rows)

    @cached_property
    def _holder(self) -> KeyHolder:
        return self.program.client_scheme.key_holder(self.secret_key.arrays)

    @cached_property
    def _encryptor(self) -> Encryptor:
        if isinstance(self._key, SecretKey):
            return self._holder
        return self.program.client_scheme.public_encryptor(self._key.arrays)

    def _header(self, kind: type[Parcel]) -> Header:
        return replace(self._key.header, kind=kind.kind)

    def _fresh_evaluation_key(self) -> EvaluationKey:
        arrays = track(self._holder.evaluation_key(), "Making keys")
        return EvaluationKey(self._header(EvaluationKey), (read_only(dict([a])) for a in arrays))

    def _encrypted(self, rows: Arrays, header: Header) -> Iterator[Arrays]:
        size = header.rows_per_chunk
        chunks = (
            {name: array[start : start + size] for name, array in slab.items()}
            for slab in slabs(rows, size)
            for start in range(0, count(slab), size)
        )
        for chunk in track(chunks, "Encrypting", header.chunks):
            values = self.program.contract.interface.encode(chunk)
            for name in header.inputs:
                yield read_only(self._encryptor.encrypt(name, values[name]))
