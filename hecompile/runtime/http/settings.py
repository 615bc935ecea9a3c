"""The options of an HTTP server."""

from dataclasses import dataclass, field

from hecompile.common.disk import PathLike
from hecompile.errors import OptionError
from hecompile.runtime.http.protocol import (
    ADMIN_TOKEN_VARIABLE,
    TOKEN_VARIABLE,
    authorization,
    is_loopback,
)
from hecompile.runtime.server import check_machine


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `Service` and `serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    """0 takes any free port."""
    token: str | None = field(default=None, repr=False)
    """By default, the one in the environment."""
    admin_token: str | None = field(default=None, repr=False)
    """Lets its holder load and retire versions. By default, the one in the environment, if any."""
    watch: bool = False
    """Whether to load a program's file as the newest version whenever it is replaced."""
    max_versions: int | None = None
    """By default 3, or as many as the server starts with."""
    certificate: PathLike | None = None
    private_key: PathLike | None = None
    device: str = "cpu"
    threads: int | None = None
    """For each request. By default, the cores are shared among the workers."""
    workers: int = 1
    """Requests that are computed at once."""
    max_queue: int = 32
    """Requests that may be arriving or waiting besides."""
    max_keys: int | None = None
    """By default, what fits in a quarter of the free memory and of the GPU's, up to 32."""
    max_body_bytes: int | None = None
    """By default, ample for one of the program's keys or chunks."""
    idle_seconds: float = 30
    """How long a client may leave a body unfinished, or a connection silent."""

    def __post_init__(self) -> None:
        check_machine(self.device, self.threads)
        if not 0 <= self.port <= 65535:
            raise OptionError(f"the port must be from 0 to 65535, not {self.port}")
        least = {
            "workers": 1,
            "max_queue": 0,
            "max_keys": 1,
            "max_versions": 1,
            "max_body_bytes": 1,
        }
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise OptionError(f"{name} must be at least {bound}, not {value}")
        if self.private_key and not self.certificate:
            raise OptionError("TLS needs a certificate as well as a private key")
        client = authorization(self.token)
        if client and client == authorization(self.admin_token, ADMIN_TOKEN_VARIABLE):
            raise OptionError(
                f"{ADMIN_TOKEN_VARIABLE} must differ from the clients' token, or any client could "
                "replace the model"
            )
        if not client and not is_loopback(self.host):
            raise OptionError(
                f"other machines can reach {self.host!r}, so it needs a token: set "
                f"{TOKEN_VARIABLE} to a long random string, and give the same to the clients"
            )
