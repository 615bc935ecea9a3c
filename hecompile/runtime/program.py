"""A compiled model: both halves and the report."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.progress import track
from hecompile.errors import FileError
from hecompile.runtime.client import Client
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Parcel, destination
from hecompile.runtime.formats.program_files import Contract, ServerHalf
from hecompile.runtime.formats.records import Stored
from hecompile.runtime.interface.results import Outputs, Results
from hecompile.runtime.interface.rows import Range, Rows, arrange, check, count, slabs
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.report import Report
from hecompile.runtime.server import Server, check_machine

SERVER_FILE, CLIENT_FILE, REPORT_FILE = "server.hec", "client.hec", "report.html"


@dataclass(frozen=True, eq=False)
class Program:
    half: ServerHalf
    html: str = field(default="", repr=False)
    """The report as a page."""

    @classmethod
    def build(
        cls,
        interface: Interface,
        ranges: Mapping[str, Range],
        backend: str,
        client: Stored,
        server: Stored,
        report: Report | None = None,
        html: str = "",
    ) -> Self:
        half = ServerHalf.build(Contract(backend, interface, ranges), client, server)
        return cls(half.with_report(report) if report else half, html)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """The program that `save`, or the command, wrote to `folder`."""
        if Path(folder).is_file():
            raise FileError(f"{folder} is a file; name the folder that holds {SERVER_FILE}")
        half, html = ServerHalf.load(Path(folder, SERVER_FILE)), ""
        with suppress(OSError):
            html = Path(folder, REPORT_FILE).read_text("utf-8", errors="replace")
        return cls(half, html)

    def save(self, folder: PathLike) -> None:
        """Write server.hec, client.hec and report.html: all of them or none."""
        with disk.creating_folder(folder) as place, destination(place / REPORT_FILE) as page:
            page.write(self.html.encode(errors="replace"))
            page.flush()
            halves = {place / SERVER_FILE: self.half, place / CLIENT_FILE: self.half.client_half}
            Parcel.save_together(halves)

    @property
    def report(self) -> Report:
        return self.half.report

    @property
    def interface(self) -> Interface:
        """The model's inputs and outputs."""
        return self.half.contract.interface

    def client(self) -> Client:
        """A client with fresh keys."""
        return Client(self.half.client_half)

    def server(
        self,
        evaluation_key: EvaluationKey | PathLike,
        device: str = "cpu",
        threads: int | None = None,
        cluster: str | None = None,
    ) -> Server:
        """A server for one client. The servers of a program share its encoded weights."""
        return Server(self.half, evaluation_key, device, threads, cluster)

    def predict(self, rows: Rows, device: str = "cpu", threads: int | None = None) -> Outputs:
        """Make keys, encrypt, run and decrypt, a chunk at a time."""
        return self.predicted(rows, device, threads).checked()

    def simulate(self, rows: Rows) -> Outputs:
        """The circuit in the clear, with its rounding and noise. Rows that diverge are NaN."""
        return self.simulated(rows).outputs

    def predicted(
        self, rows: Rows, device: str = "cpu", threads: int | None = None, final: bool = False
    ) -> Results:
        check_machine(device, threads)
        client = self.client()
        request = client.encrypt_lazily(arrange(rows, self.interface.inputs))
        server = self.server(client.evaluation_key, device, threads)
        return client.results(server.run_lazily(request, final))

    def simulated(self, rows: Rows) -> Results:
        arranged = arrange(rows, self.interface.inputs)
        check(arranged, self.interface.inputs, self.half.contract.ranges)
        whole_chunks = slabs(arranged, self.half.client_scheme.rows_per_chunk)
        values = map(self.half.server_scheme.simulate, map(self.interface.encode, whole_chunks))
        return Results(self.interface, track(values, "Simulating"), count(arranged))


load = Program.load
