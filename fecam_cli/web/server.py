"""The HTTP application of `fecam serve`. It reads only the run, and the images that it is sent."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from threadpoolctl import threadpool_limits

from fecam_cli import machine
from fecam_cli.data.images import open_image, prepare
from fecam_cli.errors import FecamError, counted
from fecam_cli.run.answers import Predictor, Unreadable
from fecam_cli.run.run import Run
from fecam_cli.web import messages
from fecam_cli.web.guard import OwnSiteOnly, is_loopback
from fecam_cli.web.listening import answer_until_stopped, listen
from fecam_cli.web.messages import Upload, check_parameters, json_response, receiving
from fecam_cli.web.openapi import MOST_IMAGES, Answer, Health, description

log = logging.getLogger(__name__)

PREVIEW_SIDE = 320


def _answer(predictor: Predictor, upload: Upload, top: int) -> Answer:
    with messages.refusing_bad_input():
        pixels = prepare(upload.image(), predictor.encoder.network.preprocessing)
        (found,) = predictor.answers([upload.name], predictor.encoder(pixels[None]), top)
    return Answer(**vars(found), version=predictor.version)


def create_app(run: Run, allowed_hosts: Sequence[str] | None = (), **settings: Any) -> Starlette:
    """Return the application that answers from a run's latest classes, with these settings.

    It answers for this machine's own names and the `allowed_hosts`, or with None for any name.
    """
    cores = anyio.CapacityLimiter(machine.cpus() + 1)

    def latest() -> Predictor:
        try:
            return run.predictor(**settings)
        except (FecamError, OSError) as error:
            log.warning("%s", error)  # it has paths, which are not for clients
            raise HTTPException(503, "the run has no classifier that can be read now") from error

    def answer_one(uploads: list[Upload], top: int) -> Answer:
        return _answer(latest(), uploads[0], top)

    def answer_many(uploads: list[Upload], top: int) -> list[Answer | Unreadable]:
        predictor, answers = latest(), list[Answer | Unreadable]()
        for upload in uploads:
            try:
                answers.append(_answer(predictor, upload, top))
            except HTTPException as error:
                answers.append(Unreadable(upload.name, error.detail))
        return answers

    def shrink(upload: Upload) -> bytes:
        with messages.refusing_bad_input():
            image = open_image(upload.image(), latest().settings.levels, side=PREVIEW_SIDE)
            return messages.as_jpeg(image, PREVIEW_SIDE)

    async def predict(answer: Callable[..., object], most: int, request: Request) -> Response:
        check_parameters(request, ["top"])
        top = request.query_params.get("top", "3")
        if not (top.isascii() and top.isdecimal() and len(top) < 7 and int(top)):
            raise HTTPException(400, "top must be a whole number from 1 up")
        async with receiving(request, most) as uploads:
            found = await anyio.to_thread.run_sync(answer, uploads, int(top), limiter=cores)
        return json_response(found)

    async def preview(request: Request) -> Response:
        check_parameters(request)
        async with receiving(request) as (upload,):
            picture = await anyio.to_thread.run_sync(shrink, upload, limiter=cores)
        return Response(picture, headers=messages.HEADERS, media_type="image/jpeg")

    def classes(request: Request) -> Response:
        check_parameters(request)
        return json_response(latest().names)

    def health(request: Request) -> Response:
        check_parameters(request)
        return json_response(Health("ok", len(latest().names)))

    routes = [
        Route("/", lambda _: messages.page_file("serve.html")),
        Route("/static/{name}", messages.static_file),
        Route("/predict", partial(predict, answer_one, 1), methods=["POST"]),
        Route("/predict-many", partial(predict, answer_many, MOST_IMAGES), methods=["POST"]),
        Route("/openapi.json", lambda _: json_response(description())),
        Route("/preview", preview, methods=["POST"]),
        Route("/classes", classes),
        Route("/health", health),
    ]
    remedy = "if that is your proxy, name it with --allow-host"
    guards = [] if allowed_hosts is None else [Middleware(OwnSiteOnly, allowed_hosts, remedy)]
    handlers = {HTTPException: messages.refusal}
    return Starlette(routes=routes, middleware=guards, exception_handlers=handlers)


def serve(run: Run, host: str, port: int, allowed_hosts: Sequence[str], **settings: Any) -> None:
    """Answer requests until a signal comes."""
    classes = counted(len(run.predictor(**settings).names), "class")
    with listen(host, port, "change --host or --port") as listener:
        address, port = listener.getsockname()[:2]
        shown = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d", classes, shown, port)
        # On a network, a server has names that it cannot know.
        knows_its_names = is_loopback(address) or allowed_hosts
        own_names = [] if is_loopback(host) else [shown]
        app = create_app(run, [*own_names, *allowed_hosts] if knows_its_names else None, **settings)
        with threadpool_limits(1, "blas"):  # requests share the cores among themselves
            answer_until_stopped(app, listener)
