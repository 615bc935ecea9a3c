"""Keys, requests and responses: what the parties keep, and what they hand each other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Self

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError, InputError
from hecompile.runtime.formats.program_files import ProgramFile
from hecompile.runtime.formats.stored_file import EVALUATION_KIND, SECRET_KIND, Header, StoredFile


class KeyedFile(StoredFile):
    """A file that belongs to one secret key, and so to the programs that the key fits."""

    def fits(self, program: ProgramFile) -> bool:
        return self.header.program == program.header.program

    def require_program(self, program: ProgramFile) -> None:
        if self.fits(program):
            return
        ours, theirs = self.header.program, program.header.program
        if ours == theirs:
            raise FileError(
                f"{program.name} has other parameters than {self.name} was made for, under the "
                "same id: it has been altered; get it again from the model's owner"
            )
        raise FileError(
            f"{self.name} was made for another program ({ours[:8]}) than {program.name} "
            f"({theirs[:8]}); use the client.hec and server.hec of one compilation, and keys "
            "made from them"
        )

    def require_key(self, key: Header, name: str) -> None:
        if self.header.key != key.key:
            raise FileError(
                f"{self.name} was made with another key ({self.header.key[:8]}) than {name} "
                f"({key.key[:8]}); use the keys of one keygen throughout"
            )


class KeyFile(KeyedFile):
    """A key of any kind. It fits every program whose parameters are those it was made for."""

    @property
    def arrays(self) -> Arrays:
        return {name: array for block in self.blocks for name, array in block.items()}

    def fits(self, program: ProgramFile) -> bool:
        if not self.header.parameters:  # A key of format 1 knows only its program's id.
            return super().fits(program)
        return self.header.parameters == program.key_parameters


class SecretKey(KeyFile):
    """Encrypts and decrypts. It never leaves the client."""

    kind = SECRET_KIND


class PublicKey(KeyFile):
    """Encrypts, and cannot decrypt. Other owners of data may hold it."""

    kind = "public key"


class EvaluationKey(KeyFile):
    """Lets the server compute, and cannot decrypt."""

    kind = EVALUATION_KIND


class CiphertextFile(KeyedFile):
    """A request or a response: encrypted rows, in chunks."""

    @property
    def rows(self) -> int:
        return self.header.rows

    def require_program(self, program: ProgramFile) -> None:
        super().require_program(program)
        if self.header.rows_per_chunk != program.client_scheme.rows_per_chunk:
            raise FileError(f"{self.name} is not split into this program's chunks; make it again")

    def split(self, chunks: int = 1) -> Iterator[Self]:
        """The same rows, in files of that many chunks each."""
        blocks, count = iter(self.blocks), chunks * self._blocks_per_chunk
        for rows in self.header.chunk_rows(chunks):
            yield type(self)(
                replace(self.header, rows=rows), list(islice(blocks, count)), self.name
            )

    @property
    def _blocks_per_chunk(self) -> int:
        return len(self.header.inputs) or 1

    def _has_all(self, blocks: int) -> bool:
        return blocks == self.header.chunks * self._blocks_per_chunk > 0


class Request(CiphertextFile):
    """Encrypted rows."""

    kind = "request"

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One request, to be read once, from several that hold other inputs of the same rows."""
        if len(parts) == 1:
            return parts[0]
        if len({(part.rows, part.header.rows_per_chunk) for part in parts}) > 1:
            counts = [part.rows for part in parts]
            raise InputError(f"requests that run together need the same rows, but have {counts}")
        inputs = tuple(name for part in parts for name in part.header.inputs)
        notes = sum(part.header.notes for part in parts)
        chunks = zip(*(part.split() for part in parts), strict=True)
        blocks = (block for chunk in chunks for part in chunk for block in part.blocks)
        return cls(replace(parts[0].header, inputs=inputs, notes=notes), blocks)


class Response(CiphertextFile):
    """Encrypted outputs, for as many rows as the request had."""

    kind = "response"

    @classmethod
    def to(cls, request: Request, blocks: Iterable[Arrays]) -> Self:
        return cls(replace(request.header, kind=cls.kind, inputs=()), blocks)
