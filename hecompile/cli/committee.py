"""`hecompile committee`: the commands of parties who share a threshold key."""

import json
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hecompile.cli import options
from hecompile.cli.network import AllowHttp, CaCertificate, Token
from hecompile.cli.terminal import say
from hecompile.errors import OptionError

if TYPE_CHECKING:
    from hecompile.common.arrays import Arrays

commands = typer.Typer(
    no_args_is_help=True, help="Compute among parties of whom no one holds the key."
)

CoordinatorUrl = Annotated[
    str, typer.Argument(metavar="URL", help="Where the coordinator listens.")
]
MembersFile = Annotated[Path, typer.Option(help="The members file, the same for every party.")]
IdentityFile = Annotated[Path, typer.Option(help="Your secret key. Its journal is kept beside it.")]
Host = Annotated[str, typer.Option(help="Any but loopback needs a token.")]
Port = Annotated[int, typer.Option(help="0 takes any free port.")]
Certificate = Annotated[Path | None, typer.Option(help="A PEM certificate, for TLS.")]
PrivateKey = Annotated[Path | None, typer.Option(help="The certificate's PEM key.")]
PhaseTimeout = Annotated[float, typer.Option(help="Seconds to wait for the members in each phase.")]
Patience = Annotated[float, typer.Option(help="Seconds to keep trying to reach the coordinator.")]


def show_phases() -> None:
    log = logging.getLogger("hecompile.federated")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)


@commands.command()
def identity(
    name: Annotated[str, typer.Argument(help="Yours in the members file.")],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", show_default="NAME.key", help="The secret key.")
    ] = None,
) -> None:
    """Make a member's secret key, and print its line for the members file."""
    from hecompile.federated.members import NAME, Identity

    if not re.fullmatch(NAME, name):
        raise OptionError("a member's name is up to 40 ASCII letters, digits, - and _")
    made, path = Identity(), output or Path(f"{name}.key")
    made.save(path)
    say(f"Wrote {path}, which stays with you. Give every party this line, for [members]:")
    print(f'{name} = "{made.public.hex()}"')


@commands.command()
def coordinate(
    members: MembersFile,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .npy file for the mean, flattened.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token: Token = None,
    certificate: Certificate = None,
    private_key: PrivateKey = None,
    timeout: PhaseTimeout = 600,
    as_json: options.Json = False,
) -> None:
    """Coordinate one round of averaging. This takes no secret."""
    from hecompile.federated import coordinate_average

    if output:
        _check_output(output, ".npy", [members])
    show_phases()
    outcome = coordinate_average(
        members,
        on_ready=lambda url: say(f"Waiting for the members at {url}"),
        host=host,
        port=port,
        token=token,
        certificate=certificate,
        private_key=private_key,
        timeout=timeout,
    )
    if output:
        _save(output, {"": outcome.mean})
    facts = ("included", "rejected", "left_out", "clip", "noise")
    if as_json:
        print(json.dumps({fact: getattr(outcome, fact) for fact in facts}))
    else:
        print(f"The mean is of {', '.join(outcome.included)}, each clipped to {outcome.clip:g}.")


@commands.command()
def average(
    url: CoordinatorUrl,
    update: Annotated[Path, typer.Argument(help="Your update: a .npy or .npz file.")],
    members: MembersFile,
    identity: IdentityFile,
    output: Annotated[Path, typer.Option("-o", "--output", help="For the mean, in the same form.")],
    weight: Annotated[float, typer.Option(help="Your number of examples.")] = 1,
    token: Token = None,
    ca_certificate: CaCertificate = None,
    allow_http: AllowHttp = False,
    timeout: Patience = 600,
) -> None:
    """Add your update to a mean, without showing it to anyone."""
    from hecompile.federated import join_average

    arrays = _load(update)
    _check_output(output, update.suffix.lower(), [update, members, identity])
    show_phases()
    mean = join_average(
        url,
        arrays,
        members=members,
        identity=identity,
        weight=weight,
        token=token,
        ca_certificate=ca_certificate,
        allow_http=allow_http,
        timeout=timeout,
    )
    _save(output, mean)
    say(f"Wrote the mean to {output}")


def _check_output(output: Path, suffix: str, sources: list[Path]) -> None:
    options.check_destination(output, sources)
    if output.suffix.lower() != suffix:
        raise OptionError(f"the mean goes in a {suffix} file, not in {output}")


def _load(path: Path) -> "Arrays":
    import zipfile

    import numpy as np

    from hecompile.common import disk
    from hecompile.errors import InputError

    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"an update is a .npy or .npz file, not {path}")
    try:
        with disk.explaining(f"read {path}"), open(path, "rb") as file:
            loaded = np.load(file)
            return dict(loaded.items()) if path.suffix.lower() == ".npz" else {"": loaded.view()}
    except (ValueError, EOFError, AttributeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} holds no numeric arrays of its kind; save it again") from error


def _save(path: Path, arrays: "Arrays") -> None:
    import numpy as np

    from hecompile.runtime.formats.stored_file import destination

    with destination(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays[""])
        else:
            np.savez(file, **arrays)
