"""A compiled model, as its owner holds it: both parties' files and the report."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Self, cast

from hecompile.common import disk
from hecompile.common.arrays import Arrays, Bounds, Floats, Values
from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.errors import FileError, OptionError
from hecompile.runtime.client import Client, chunks_of
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey
from hecompile.runtime.formats.program_files import ClientProgram, Contract, ServerProgram
from hecompile.runtime.formats.records import Stored
from hecompile.runtime.formats.stored_file import StoredFile, destination
from hecompile.runtime.interface.decoding import Decoding
from hecompile.runtime.interface.results import Causes, Outputs, Results, gathered
from hecompile.runtime.interface.rows import Rows, Screened, count
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.isolation import bystanders, isolate
from hecompile.runtime.report import Check, Report
from hecompile.runtime.server import Server, check_machine

SERVER_FILE, CLIENT_FILE, REPORT_FILE = "server.hec", "client.hec", "report.html"


@dataclass(frozen=True, eq=False)
class Program:
    """A compiled model. It makes clients and servers, or plays both to try the model out."""

    server_program: ServerProgram
    html: str = field(default="", repr=False)
    """The report as a page."""

    @classmethod
    def build(
        cls,
        interface: Interface,
        ranges: Mapping[str, Bounds],
        backend: str,
        client: Stored,
        server: Stored,
        report: Report | None = None,
        html: str = "",
        decoding: Decoding | None = None,
    ) -> Self:
        contract = Contract(backend, interface, ranges, decoding or Decoding())
        built = ServerProgram.build(contract, client, server)
        return cls(built.with_report(report) if report else built, html)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """The program that `save`, or the command, wrote to `folder`."""
        if Path(folder).is_file():
            raise FileError(f"{folder} is a file; name the folder that holds {SERVER_FILE}")
        loaded, html = ServerProgram.load(Path(folder, SERVER_FILE)), ""
        with suppress(OSError):
            html = Path(folder, REPORT_FILE).read_text("utf-8", errors="replace")
        return cls(loaded, html)

    def save(self, folder: PathLike) -> None:
        """Write server.hec, client.hec and report.html: all of them or none."""
        with disk.creating_folder(folder) as place, destination(place / REPORT_FILE) as page:
            page.write(self.html.encode(errors="replace"))
            page.flush()
            server, client = self.server_program, self.server_program.client_program
            StoredFile.save_together({place / SERVER_FILE: server, place / CLIENT_FILE: client})

    @property
    def report(self) -> Report:
        return self.server_program.report

    @property
    def interface(self) -> Interface:
        """The model's inputs and outputs."""
        return self.server_program.contract.interface

    def client(self) -> Client:
        """A client with fresh keys."""
        return Client(self.server_program.client_program)

    def server(
        self,
        evaluation_key: EvaluationKey | PathLike,
        device: str = "cpu",
        threads: int | None = None,
        cluster: str | None = None,
    ) -> Server:
        """A server for one client. The servers of a program share its encoded weights."""
        return Server(self.server_program, evaluation_key, device, threads, cluster)

    def predict(self, rows: Rows, device: str = "cpu", threads: int | None = None) -> Outputs:
        """Make keys, encrypt, run and decrypt, a chunk at a time.

        A row that is bad or diverges costs only itself: `DivergenceError` names it, and holds the
        answers of the others.
        """
        return self.predicted(rows, device, threads).checked()

    def simulate(self, rows: Rows) -> Outputs:
        """The circuit in the clear, with its rounding and noise. Bad or diverged rows are NaN."""
        return self.simulated(rows).outputs

    def check(
        self, model: Any, rows: Rows, encrypt: bool = False, threads: int | None = None
    ) -> Check:
        """Hold the program to its promise on these rows, against the ONNX model.

        The program is simulated, unless `encrypt` is set.
        """
        # By name, since a deployed program must load without the compiler's libraries.
        checking = import_module("hecompile.compiler.check")
        return cast(Check, checking.check(self, model, rows, encrypt, threads))

    def predicted(
        self, rows: Rows, device: str = "cpu", threads: int | None = None, final: bool = False
    ) -> Results:
        """What `predict` returns, with the rows that have no answer marked and not raised."""
        check_machine(device, threads)
        if self.server_program.is_interactive:
            return self._played(self.server_program.screened(rows), device)
        screened, client = self.server_program.screened(rows), self.client()
        server = self.server(client.evaluation_key, device, threads)
        size, total = client.program.client_scheme.rows_per_chunk, len(screened.bad)

        def run(chunks: Iterable[Arrays], rows: int) -> dict[str, Floats]:
            request = client.encrypt_chunks(chunks, rows, screened.rows)
            return gathered(client.circuit_outputs(server.run_lazily(request, final)), rows)

        values = run(chunks_of(screened, size), total)
        unclear = bystanders(values, screened.bad, size)
        isolate(values, screened.rows, unclear, size, lambda c: run([c], count(c)), self._simulate)
        return self._results([values], screened)

    def simulated(self, rows: Rows) -> Results:
        """What `simulate` returns, with the rows that have no answer marked."""
        screened = self.server_program.screened(rows)
        whole_chunks = screened.slabs(self.server_program.client_scheme.rows_per_chunk)
        return self._results(track(map(self._simulate, whole_chunks), "Simulating"), screened)

    def _played(self, screened: Screened, device: str) -> Results:
        server = self.server_program.hybrid_server
        server.memory_needs(device)  # A GPU is refused.
        size = self.server_program.client_scheme.rows_per_chunk
        outputs = server.play_both(map(self.interface.encode, chunks_of(screened, size)))
        return self._results(track(outputs, "Running", -(-len(screened.bad) // size)), screened)

    def _simulate(self, rows: Arrays) -> Values:
        program = self.server_program
        return program.contract.decode(program.server_scheme.simulate(self.interface.encode(rows)))

    def _results(self, chunks: Iterable[Values], screened: Screened) -> Results:
        causes, version = Causes(screened.bad, screened.message), self.server_program.header.program
        return Results(self.interface, chunks, len(screened.bad), causes, version)


load = Program.load


def server_file(source: Program | PathLike) -> ServerProgram:
    """The server.hec of a program, of a program's folder, or at a path."""
    if isinstance(source, Program):
        return source.server_program
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"expected a program or its path, not {type(source).__name__}")
    return ServerProgram.load(server_path(source))


def server_path(path: PathLike) -> Path:
    """`path`, or if that is a program's folder, the server.hec in it."""
    return Path(path, SERVER_FILE) if os.path.isdir(path) else Path(path)


def client_file(source: Program | PathLike) -> ClientProgram:
    """The client.hec of a program, of a program's folder, or of either file at a path."""
    if isinstance(source, str | os.PathLike) and StoredFile.kind_at(source) == ClientProgram.kind:
        return ClientProgram.load(source)
    return server_file(source).client_program
