"""Who may do what: the clients' token, the administrator's, and loopback without either."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

import fastapi
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from hecompile.runtime.http import protocol
from hecompile.runtime.http.settings import Settings


class Access:
    """Checks that raise `HTTPException`."""

    def __init__(self, settings: Settings) -> None:
        self._client = protocol.authorization(settings.token)
        self._admin = protocol.authorization(settings.admin_token, protocol.ADMIN_TOKEN_VARIABLE)

    def require_client(self, call: HTTPConnection) -> None:
        if _presents(call, self._client) or _presents(call, self._admin):
            return
        if self._client:
            problem = f"the token is missing or wrong; set {protocol.TOKEN_VARIABLE}"
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        # A web page can reach loopback under a name of its own, and then read the answers.
        with suppress(ValueError):
            if protocol.is_loopback(urlsplit(f"//{call.headers.get('host')}").hostname or ""):
                return
        raise HTTPException(
            403, "without a token, the server answers only to localhost and loopback addresses"
        )

    def require_admin(self, call: fastapi.Request) -> None:
        variable = protocol.ADMIN_TOKEN_VARIABLE
        if not self._admin:
            raise HTTPException(403, f"the server was started without {variable}, so nobody may")
        if not _presents(call, self._admin):
            raise HTTPException(403, f"only the administrator's token may do this; set {variable}")


def _presents(call: HTTPConnection, authorization: str | None) -> bool:
    given = call.headers.get("authorization", "").encode()
    return authorization is not None and secrets.compare_digest(given, authorization.encode())
