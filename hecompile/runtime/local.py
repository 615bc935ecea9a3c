"""A request's chunks, computed in this process."""

from collections.abc import Iterator

from hecompile.common.arrays import Arrays
from hecompile.runtime.formats import notes
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.formats.stored_file import read_only


class LocalEngine:
    """Answers one client's requests on this machine's processor or GPU."""

    def __init__(
        self, program: ServerProgram, key: EvaluationKey, device: str, threads: int
    ) -> None:
        self._evaluator = program.server_scheme.evaluator(key.arrays, device, threads)

    def answer(self, request: Request, final: bool) -> Iterator[Arrays]:
        for number, chunk in enumerate(request.split(), 1):
            inputs = dict(zip(chunk.header.inputs, chunk.blocks, strict=True))
            sealed = notes.forwarded(inputs.values(), chunk.header.notes, chunk.rows)
            outputs = self._evaluator.run(inputs, final and number == request.header.chunks)
            yield read_only({**outputs, **sealed})

    def close(self) -> None:
        pass
