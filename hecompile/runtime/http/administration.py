"""Changing the versions that a running server holds, from another process."""

import json
from contextlib import closing

from hecompile.common.disk import PathLike
from hecompile.errors import OptionError, ServiceError
from hecompile.runtime.http import protocol
from hecompile.runtime.http.channel import Channel
from hecompile.runtime.program import Program, server_file


def deploy(
    url: str,
    program: Program | PathLike | None = None,
    *,
    retire: str | None = None,
    admin_token: str | None = None,
    ca_certificate: PathLike | None = None,
    allow_http: bool = False,
    timeout: float = 600,
) -> list[str]:
    """Make `program` the newest version at `url`, and then retire the version `retire`.

    Returns the ids of the server's versions, the newest last. To ask only for those, the clients'
    token will do.
    """
    variable = protocol.ADMIN_TOKEN_VARIABLE
    authorization = protocol.authorization(admin_token, variable)
    if not authorization and (program is not None or retire is not None):
        raise OptionError(f"changing a server's versions needs its {variable}; set that here too")
    retired = None if retire is None else protocol.checked_version(retire)
    file = None if program is None else server_file(program)
    authorization = authorization or protocol.authorization(None)
    with closing(Channel(url, authorization, ca_certificate, allow_http, timeout)) as channel:
        if file:
            channel.call("POST", protocol.VERSIONS_ROUTE, file)
        if retired:
            channel.call("DELETE", protocol.VERSION_ROUTE.format(version=retired))
        listing = channel.call("GET", protocol.VERSIONS_ROUTE)
    try:
        return list(map(str, json.loads(bytes(listing))["versions"]))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ServiceError(f"{url} does not look like a hecompile server") from error
