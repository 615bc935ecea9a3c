"""A request's chunks, computed in this process."""

from collections.abc import Iterator

from hecompile.common.arrays import Arrays
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request, read_only
from hecompile.runtime.formats.program_files import ServerHalf


class Local:
    def __init__(self, program: ServerHalf, key: EvaluationKey, device: str, threads: int) -> None:
        self._evaluator = program.server_scheme.evaluator(key.arrays, device, threads)

    def answer(self, request: Request, final: bool) -> Iterator[Arrays]:
        for number, chunk in enumerate(request.split(), 1):
            inputs = dict(zip(chunk.header.inputs, chunk.blocks, strict=True))
            yield read_only(self._evaluator.run(inputs, final and number == request.header.chunks))

    def close(self) -> None:
        pass
