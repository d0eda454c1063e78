"""The HTTP application of `fecam serve`. It reads only the run, and the images that it is sent."""

import logging
import socket
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from threadpoolctl import threadpool_limits

from fecam_cli import machine
from fecam_cli.data.images import BrokenImageError, pixel_count, prepare
from fecam_cli.data.samples import ImageBytes
from fecam_cli.errors import FecamError, MissingExtraError, counted
from fecam_cli.limits import MAX_BODY_BYTES, MAX_SERVED_PIXELS
from fecam_cli.run.answers import Prediction, Predictor
from fecam_cli.run.run import Run

log = logging.getLogger(__name__)

MOST_BODIES = 32  # in memory at once; further requests wait
SECONDS_TO_SEND = 60
POLICY = (
    "default-src 'none'; connect-src 'self'; img-src blob: data:; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


def _json(value: object, status: int = 200, headers: Any = None) -> Response:
    headers = {"X-Content-Type-Options": "nosniff", **(headers or {})}
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def _refusal(request: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code, error.headers)


async def _chunks(request: HttpRequest) -> AsyncIterator[bytes]:
    """Yield the body as it comes, until it is known to be too large."""
    too_large = HTTPException(413, f"the body is above the limit of {MAX_BODY_BYTES:,} bytes")
    size = 0
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for chunk in request.stream():
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise too_large
        yield chunk


async def _image(request: HttpRequest) -> ImageBytes:
    """Return the image in a request: its body, or the one file of a form."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return ImageBytes(b"".join([chunk async for chunk in _chunks(request)]), "in the body")
    try:
        form = await MultiPartParser(request.headers, _chunks(request)).parse()  # type: ignore[arg-type]
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the form cannot be read: {error}") from error
    try:
        uploads = [each for _, each in form.multi_items() if isinstance(each, UploadFile)]
        if len(uploads) != 1:
            raise HTTPException(
                400, f"the form has {counted(len(uploads), 'file')}: send one image"
            )
        return ImageBytes(await uploads[0].read(), uploads[0].filename or "in the form")
    finally:
        await form.close()


def create_app(run: Run, **settings: Any) -> Starlette:
    """Return the application that answers from a run's latest classes, with these settings."""
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    bodies, cores = anyio.CapacityLimiter(MOST_BODIES), anyio.CapacityLimiter(machine.cpus() + 1)

    def latest() -> Predictor:
        try:
            return run.predictor(**settings)
        except (FecamError, OSError) as error:
            log.warning("%s", error)  # it has paths, which are not for clients
            raise HTTPException(503, "the run has no classifier that can be read now") from error

    def answer(image: ImageBytes, top: int) -> Prediction:
        predictor = latest()
        if pixel_count(image) > MAX_SERVED_PIXELS:
            raise HTTPException(
                413, f"the image is above the limit of {MAX_SERVED_PIXELS:,} pixels"
            )
        try:
            pixels = prepare(image, predictor.encoder.network.preprocessing)
            name = "" if image.name.startswith("in the ") else image.name
            return predictor.answers([name], predictor.encoder(pixels[None]), top)[0]
        except FecamError as error:
            status = {BrokenImageError: 400, MissingExtraError: 415}.get(type(error), 422)
            raise HTTPException(status, str(error)) from error

    async def predict(request: HttpRequest) -> Response:
        top = request.query_params.get("top", "3")
        if not (top.isascii() and top.isdecimal() and len(top) < 7 and int(top)):
            raise HTTPException(400, "top must be a whole number from 1 up")
        async with bodies:
            try:
                with anyio.fail_after(SECONDS_TO_SEND):
                    image = await _image(request)
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(
                    408, f"the body did not come within {SECONDS_TO_SEND} s"
                ) from None
            return _json(await anyio.to_thread.run_sync(answer, image, int(top), limiter=cores))

    routes = [
        Route("/", lambda _: HTMLResponse(page, headers={"Content-Security-Policy": POLICY})),
        Route("/predict", predict, methods=["POST"]),
        Route("/classes", lambda _: _json(latest().names)),
        Route("/health", lambda _: _json({"status": "ok", "classes": len(latest().names)})),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


def serve(run: Run, host: str, port: int, **settings: Any) -> None:
    """Answer requests until a signal comes."""
    classes = counted(len(run.predictor(**settings).names), "class")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FecamError(
            f"cannot listen on {host}:{port} ({reason}): change --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = f"[{host}]" if ":" in host else host
    log.info("Serving %s at http://%s:%d", classes, shown, listener.getsockname()[1])
    config = uvicorn.Config(
        create_app(run, **settings), log_level="warning", ws="none", timeout_graceful_shutdown=5
    )
    with listener, threadpool_limits(1, "blas"):  # requests share the cores among themselves
        uvicorn.Server(config).run([listener])
