"""Running an application on a port until a signal comes."""

import asyncio
import logging
import socket
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from fecam_cli.errors import FecamError

SECONDS_TO_FINISH = 2  # for the requests that are under way when the server is stopped


def listen(host: str, port: int, remedy: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FecamError(f"cannot listen on {host}:{port} ({reason})", remedy) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def answer_until_stopped(app: ASGIApp, listener: socket.socket) -> None:
    """Serve requests. Those that a stop cuts off end without a traceback."""

    async def quietly_cancelled(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    config = uvicorn.Config(
        quietly_cancelled,
        log_level="warning",
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])
