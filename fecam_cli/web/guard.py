"""Keeping other sites' pages from using a server that a browser on this machine can reach."""

import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fecam_cli.web.messages import json_response


def host_name(address: str) -> str:
    """Return the name in a Host header or a URL, in lower case; empty if it has none."""
    with suppress(ValueError):
        return urlsplit(address if "//" in address else f"//{address}").hostname or ""
    return ""


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


class OwnSiteOnly:
    """Middleware that refuses a request for a foreign Host, or from a foreign Origin.

    A site can point a name of its own at this machine, and Host then has that name.
    """

    def __init__(self, app: ASGIApp, allowed: Iterable[str], remedy: str) -> None:
        self._app, self._allowed, self._remedy = app, set(map(host_name, allowed)), remedy

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not (is_loopback(host_name(host)) or host_name(host) in self._allowed):
            return f"this server does not answer for the host '{host}'"
        if origin and origin.partition("://")[2] != host and host_name(origin) not in self._allowed:
            return f"this server does not answer pages from '{origin}'"
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        objection = self._objection(Headers(scope=scope)) if scope["type"] == "http" else None
        if objection:
            refusal = json_response({"error": f"{objection}: {self._remedy}"}, 403)
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)
