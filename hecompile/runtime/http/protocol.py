"""What both ends of a connection agree on."""

import ipaddress
import os
import re

from hecompile.errors import OptionError

PROGRAM_ROUTE = "/v1/client.hec"
KEY_ROUTE = "/v1/keys/{key_id}"
RUN_ROUTE = "/v1/run"
UNKNOWN_KEY = 428
"""The status that asks a client to upload its evaluation key and try again."""
BUSY = 503
MEDIA_TYPE = "application/octet-stream"
TOKEN_VARIABLE = "HECOMPILE_TOKEN"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def authorization(token: str | None) -> str | None:
    """The Authorization header for `token`, or for the one in the environment."""
    token = token or os.environ.get(TOKEN_VARIABLE)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise OptionError("the token may hold only ASCII letters, digits and punctuation")
    return f"Bearer {token}" if token else None
