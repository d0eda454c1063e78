"""The HTTP application of `fecam teach`. Every route but those of its scripts needs the token."""

import inspect
import logging
import os
import re
import secrets
import signal
import sys
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from fecam_cli import machine
from fecam_cli.data.folders import class_name
from fecam_cli.data.heaps import check_heap_folder
from fecam_cli.errors import FecamError
from fecam_cli.web import messages
from fecam_cli.web.guard import OwnSiteOnly
from fecam_cli.web.listening import answer_until_stopped, listen
from fecam_cli.web.messages import check_parameters, json_response
from fecam_cli.web.teaching import archives, photos
from fecam_cli.web.teaching.actions import Actions
from fecam_cli.web.teaching.heap import Photo
from fecam_cli.web.teaching.workbench import Workbench

log = logging.getLogger(__name__)

ACTIONS = ("assign", "rename", "remove", "forget", "undo", "redo", "improve", "stop", "bundle")
_BUTTONS = re.compile(r"`fecam (forget|improve|undo|redo)`")
_POLICY = f"{messages.POLICY}; frame-ancestors 'none'"


def for_the_page(text: str) -> str:
    """Return a message with the page's buttons in place of their commands."""
    return _BUTTONS.sub(lambda found: f"“{found[1].capitalize()}”", class_name(text))


def _is_given(request: Request, name: str, secret: str | None) -> bool:
    given = request.query_params.get(name, "")
    return bool(secret) and secrets.compare_digest(given.encode(), str(secret).encode())


def _arguments_of(method: Callable[..., int], body: bytes) -> dict[str, Any]:
    """Return the JSON of a request as a method's arguments, each checked against its type."""
    fields = [(p.name, p.annotation) for p in inspect.signature(method).parameters.values()]
    kind = msgspec.defstruct("Arguments", fields, forbid_unknown_fields=True)
    try:
        return msgspec.structs.asdict(msgspec.json.decode(body, type=kind))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HTTPException(400, f"the request cannot be read: {error}") from error


class _Routes:
    """The answer to each request. Whatever computes does so on a thread."""

    def __init__(self, bench: Workbench, actions: Actions, token: str, ticket: str | None) -> None:
        self._bench, self._actions, self._token, self._ticket = bench, actions, token, ticket
        self._cores = anyio.CapacityLimiter(machine.cpus() + 1)

    def guarded(
        self, path: str, answer: Callable[[Request], Awaitable[Response]], method: str = "GET"
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            if not _is_given(request, "token", self._token):
                raise HTTPException(403, "open the address that `fecam teach` has printed")
            check_parameters(request, ["token"])
            try:
                return await answer(request)
            except FecamError as error:
                raise HTTPException(422, for_the_page(str(error))) from error

        return Route(f"/api/{path}", endpoint, methods=[method])

    async def page(self, request: Request) -> Response:
        if _is_given(request, "ticket", self._ticket):
            self._ticket = None
            return RedirectResponse(f"/?token={self._token}", 303)
        if _is_given(request, "token", self._token):
            return messages.page_file("teach.html", policy=_POLICY)
        return messages.page_file("locked.html", 403, _POLICY)

    async def status(self, request: Request) -> Response:
        status = self._bench.status()
        outcomes = [
            replace(o, text=for_the_page(o.text), warnings=list(map(for_the_page, o.warnings)))
            for o in status.outcomes
        ]
        problem = status.problem and for_the_page(status.problem)
        return json_response(replace(status, outcomes=outcomes, problem=problem))

    async def board(self, request: Request) -> Response:
        return json_response(self._bench.board)

    async def act(self, name: str, request: Request) -> Response:
        method = getattr(self._actions, name)
        arguments = _arguments_of(method, await messages.read_body(request))
        return json_response({"job": method(**arguments)})

    async def details(self, request: Request) -> Response:
        return json_response(
            await self._computed(photos.details, self._bench, self._photo(request))
        )

    async def picture(self, request: Request) -> Response:
        photo, network = self._photo(request), self._bench.heap.now.network
        levels, size = (
            network.preprocessing.levels if network else None,
            request.path_params["size"],
        )
        if size == "crop" and network:
            data = await self._computed(photos.crop, photo, network.preprocessing)
        elif size in ("small", "large"):
            draw = photos.thumbnail if size == "small" else photos.large_picture
            data = await self._computed(draw, photo, levels)
        else:
            raise HTTPException(404)
        lasting = "private, max-age=3600" if size == "small" else "no-store"
        return Response(data, 200, {**messages.HEADERS, "Cache-Control": lasting}, "image/jpeg")

    async def upload(self, request: Request) -> Response:
        async with messages.receiving(request) as (upload,):
            photo = await self._computed(lambda: photos.keep_upload(self._bench, upload.image()))
        return json_response({"id": photo.id})

    async def delete(self, request: Request) -> Response:
        await self._computed(photos.delete_upload, self._bench, self._photo(request))
        return json_response({})

    async def sorted_folders(self, request: Request) -> Response:
        return _download("sorted.zip", await self._computed(archives.sorted_entries, self._bench))

    async def bundle(self, request: Request) -> Response:
        folder = self._actions.take_bundle()
        response = _download("classifier.zip", archives.folder_entries(Path(folder.name)))
        response.background = BackgroundTask(folder.cleanup)
        return response

    def _photo(self, request: Request) -> Photo:
        photo = self._bench.heap.now.photos.get(request.path_params["id"])
        if photo is None:
            raise HTTPException(404, "that photo has changed or is gone")
        return photo

    async def _computed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await anyio.to_thread.run_sync(function, *arguments, limiter=self._cores)


def _download(name: str, entries: list[archives.Entry]) -> Response:
    headers = {**messages.HEADERS, "Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(archives.zipped(entries), 200, headers, "application/zip")


def create_app(
    bench: Workbench, actions: Actions, token: str, ticket: str | None = None
) -> Starlette:
    """Return the application of the page. A `ticket` leads to the page's address, but only once."""
    own = _Routes(bench, actions, token, ticket)
    routes = [
        Route("/", own.page),
        Route("/static/{name}", messages.static_file),
        own.guarded("status", own.status),
        own.guarded("board", own.board),
        own.guarded("photos", own.upload, "POST"),
        own.guarded("photos/{id}", own.details),
        own.guarded("photos/{id}/delete", own.delete, "POST"),
        own.guarded("photos/{id}/{size}", own.picture),
        own.guarded("sorted.zip", own.sorted_folders),
        own.guarded("classifier.zip", own.bundle),
        *(own.guarded(name, partial(own.act, name), "POST") for name in ACTIONS),
    ]
    guard = Middleware(OwnSiteOnly, (), "open the address that `fecam teach` has printed")
    return Starlette(
        routes=routes, middleware=[guard], exception_handlers={HTTPException: messages.refusal}
    )


def _has_a_screen() -> bool:
    """Return whether a browser would open in a window, and not take over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def teach(
    run_dir: Path, folder: Path | None, port: int, opens_browser: bool, **settings: Any
) -> None:
    """Serve the page on this machine alone, until a signal comes."""
    if folder:
        check_heap_folder(folder)
    token, ticket = secrets.token_urlsafe(16), None
    bench = Workbench(run_dir, folder, **settings)
    with listen("127.0.0.1", port, "change --port") as listener, closing(Actions(bench)) as actions:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        with bench:
            log.info("Teach at %s?token=%s", address, token)
            log.info("Each change is saved in %s. Ctrl-C ends the page", run_dir)
            if opens_browser and _has_a_screen():
                ticket = secrets.token_urlsafe(16)  # other users can see the browser's arguments
                link = f"{address}?ticket={ticket}"
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
            try:
                answer_until_stopped(create_app(bench, actions, token, ticket), listener)
            finally:
                if bench.jobs.open:
                    log.info("Finishing the last changes. Another Ctrl-C gives them up")
                    signal.signal(signal.SIGINT, signal.SIG_DFL)
