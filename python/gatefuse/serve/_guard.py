"""Who may use the server. These checks keep out other machines, and pages that the user's browser shows."""

import re
import secrets
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gatefuse.serve._wire import Refusal

_OWN_HOSTS = ("localhost", "127.0.0.1", "::1")


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        if isinstance(keys, str):
            raise ValueError("keys: expected a list of keys, got one string")
        self._keys = [key.encode(errors="replace") for key in keys]
        if not all(re.fullmatch(rb"[!-~]+", key) for key in self._keys):
            raise ValueError("an API key must be one or more printable ASCII characters, without spaces")

    def cache_group(self, headers: Headers) -> int:
        """Each key has its own, or the time to the first token would tell what others have asked."""
        if not self._keys:
            return 0
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for group, key in enumerate(self._keys, 1):
                if secrets.compare_digest(given.encode(), key):
                    return group
        raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


def _host_name(host: str) -> str:
    """Without the port and the brackets."""
    found = re.fullmatch(r"\[(.+)\](?::\d*)?|([^:]+)(?::\d*)?", host)
    return (found[1] or found[2] if found else host).lower()


class SiteGuard:
    """A foreign Host is a page whose name was pointed at this machine. A foreign Origin is any other page."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._app = app
        self._hosts = {*_OWN_HOSTS, *map(_host_name, hosts)}
        self._origins = set(origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (self._app if refusal is None else refusal.response(scope))(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        reached_at = (scope.get("server") or [None])[0]
        if _host_name(host) != reached_at and not self._hosts & {_host_name(host), "*"}:
            return Refusal(403, f"the host {host!r} is not this server's; --allow-host adds it")
        if origin not in (None, f"http://{host}", f"https://{host}") and not self._origins & {origin, "*"}:
            return Refusal(403, f"pages from {origin!r} may not use this server; --allow-origin lets them")
        return None
