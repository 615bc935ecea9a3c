"""The commands that speak HTTP."""

import signal
from pathlib import Path
from typing import Annotated

import typer

import hecompile
from hecompile.cli import options
from hecompile.cli.terminal import say, showing_progress

Token = Annotated[
    str | None,
    typer.Option(help="The shared secret. Prefer HECOMPILE_TOKEN, which `ps` does not show."),
]


def serve(
    program: options.ServerFile,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    token: Token = None,
    certificate: Annotated[Path | None, typer.Option(help="A PEM certificate, for TLS.")] = None,
    private_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    device: options.Device = options.DeviceName.cpu,
    threads: options.Threads = None,
    workers: Annotated[int, typer.Option(min=1, help="Requests computed at once.")] = 1,
    max_queue: Annotated[int, typer.Option(min=0, help="Requests that may wait.")] = 32,
    max_keys: Annotated[
        int | None, typer.Option(min=1, show_default="up to 32", help="Evaluation keys to hold.")
    ] = None,
    max_body: Annotated[
        int | None,
        typer.Option(
            parser=options.parse_size,
            metavar="SIZE",
            show_default="ample for the program",
            help="The largest upload, such as 500MB.",
        ),
    ] = None,
) -> None:
    """Serve a program over HTTP."""
    service = hecompile.Service(
        program,
        host=host,
        port=port,
        token=token,
        certificate=certificate,
        private_key=private_key,
        device=device.value,
        threads=threads,
        workers=workers,
        max_queue=max_queue,
        max_keys=max_keys,
        max_body_bytes=max_body,
    )
    # uvicorn raises the signal again after it has shut down; a requested stop is a success.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stop())
    say(f"Serving {program} at {service.url}")
    service.run()


def query(
    url: Annotated[str, typer.Argument(metavar="URL", help="Where `hecompile serve` listens.")],
    inputs: options.Inputs,
    keys: Annotated[Path, typer.Option(help="The folder of your keys, made at first use.")],
    output: options.Output = None,
    token: Token = None,
    ca_certificate: Annotated[
        Path | None, typer.Option(help="A PEM certificate to trust, in place of the system's.")
    ] = None,
    allow_http: Annotated[
        bool, typer.Option("--allow-http", help="Send the token to another machine without TLS.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each answer.")] = 600,
    divide_by: options.DivideBy = 1,
    as_json: options.Json = False,
) -> None:
    """Encrypt rows, have a server run them, and decrypt."""
    from hecompile.cli.answers import deliver
    from hecompile.runtime.interface.results import Results
    from hecompile.runtime.io.readers import read_rows

    with showing_progress():
        connection = hecompile.Connection(
            url,
            keys,
            token=token,
            ca_certificate=ca_certificate,
            allow_http=allow_http,
            timeout=timeout,
        )
    interface = connection.client.program.contract.interface

    def compute() -> Results:
        return connection.predicted(read_rows(inputs, interface.inputs, divisor=divide_by))

    with connection:
        deliver(compute, interface, output, inputs, as_json)
