"""What both ends of a connection agree on."""

import ipaddress
import os
import re

from hecompile.errors import OptionError

PROGRAM_ROUTE = "/v1/client.hec"
KEY_ROUTE = "/v1/keys/{key_id}"
RUN_ROUTE = "/v1/run"
VERSIONS_ROUTE = "/v1/versions"
VERSION_ROUTE = "/v1/versions/{version}"
ONLY_NEWEST = "newest"
"""The query parameter that has a request refused, with 409, if its version has been replaced."""
NEWEST_HEADER = "Hecompile-Newest"
"""Names the newest version, in a refusal that moving to it would mend."""
UNKNOWN_KEY = 428
"""The status that asks a client to upload its evaluation key and try again."""
BUSY = 503
MEDIA_TYPE = "application/octet-stream"
TOKEN_VARIABLE = "HECOMPILE_TOKEN"
ADMIN_TOKEN_VARIABLE = "HECOMPILE_ADMIN_TOKEN"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def authorization(token: str | None, variable: str = TOKEN_VARIABLE) -> str | None:
    """The Authorization header for `token`, or for the one in the environment `variable`."""
    token = token or os.environ.get(variable)
    if token and not re.fullmatch(r"[!-~]+", token):
        raise OptionError("the token may hold only ASCII letters, digits and punctuation")
    return f"Bearer {token}" if token else None


def checked_version(version: str) -> str:
    if not (isinstance(version, str) and re.fullmatch("[0-9a-f]{8,64}", version)):
        raise OptionError(
            f"a version is a program's id, or its first 8 or more characters, not {version!r}; "
            "`hecompile inspect` shows it"
        )
    return version
