"""Compile a trained ONNX model into a program that runs on encrypted inputs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hecompile.errors import (
    AccuracyError,
    DivergenceError,
    Error,
    FileError,
    InputError,
    ModelError,
    OptionError,
    ResourceError,
    ServiceError,
)

# Imported at first use, so that the command starts fast and a client or server never loads onnx.
_HOMES = {
    "compile": "compiler",
    "load": "runtime.program",
    "Program": "runtime.program",
    "Report": "runtime.report",
    "Client": "runtime.client",
    "Server": "runtime.server",
    "EvaluationKey": "runtime.formats.key_and_ciphertext_files",
    "PublicKey": "runtime.formats.key_and_ciphertext_files",
    "Request": "runtime.formats.key_and_ciphertext_files",
    "Response": "runtime.formats.key_and_ciphertext_files",
    "SecretKey": "runtime.formats.key_and_ciphertext_files",
    "Service": "runtime.http.service",
    "serve": "runtime.http.service",
    "Connection": "runtime.http.connection",
    "query": "runtime.http.connection",
    "deploy": "runtime.http.administration",
}

if TYPE_CHECKING:
    from hecompile.compiler import compile
    from hecompile.runtime.client import Client
    from hecompile.runtime.formats.key_and_ciphertext_files import (
        EvaluationKey,
        PublicKey,
        Request,
        Response,
        SecretKey,
    )
    from hecompile.runtime.http.administration import deploy as deploy
    from hecompile.runtime.http.connection import Connection as Connection
    from hecompile.runtime.http.connection import query as query
    from hecompile.runtime.http.service import Service as Service
    from hecompile.runtime.http.service import serve as serve
    from hecompile.runtime.program import Program, load
    from hecompile.runtime.report import Report
    from hecompile.runtime.server import Server
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'hecompile' has no attribute {name!r}")
        return getattr(import_module(f"hecompile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# The names that need the extra `serve` are left out, so that `import *` works without it.
__all__ = [
    "AccuracyError",
    "Client",
    "DivergenceError",
    "Error",
    "EvaluationKey",
    "FileError",
    "InputError",
    "ModelError",
    "OptionError",
    "Program",
    "PublicKey",
    "Report",
    "Request",
    "ResourceError",
    "Response",
    "SecretKey",
    "Server",
    "ServiceError",
    "compile",
    "load",
]
