"""What both servers read from a request, and how they answer."""

import io
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from importlib.resources import files
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

import anyio
import msgspec
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from fecam_cli.data.images import BrokenImageError, pixel_count
from fecam_cli.data.samples import ImageBytes
from fecam_cli.errors import FecamError, MissingExtraError, counted, some
from fecam_cli.limits import MAX_BODY_BYTES, MAX_SERVED_PIXELS

SECONDS_TO_SEND = 60
BYTES_IN_MEMORY = 1 << 20  # of a body that is on its way; the rest waits on the disk
HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob: data:; base-uri 'none'; form-action 'none'"
)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {**HEADERS, "Cache-Control": "no-store", **(headers or {})}
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return json_response({"error": error.detail}, error.status_code, error.headers)


@cache
def _page_files() -> dict[str, bytes]:
    own = files("fecam_cli.web").joinpath("static").iterdir()
    look = files("fecam_cli.report").joinpath("templates/look.css")
    return {file.name: file.read_bytes() for file in (*own, look)}


def page_file(name: str, status: int = 200, policy: str = POLICY) -> Response:
    """Return a page, or one of the scripts and style sheets of the pages."""
    if name not in _page_files():
        raise HTTPException(404)
    headers = {**HEADERS, "Content-Security-Policy": policy, "Cache-Control": "no-cache"}
    return Response(_page_files()[name], status, headers, _TYPES[name.rpartition(".")[2]])


async def static_file(request: Request) -> Response:
    name = request.path_params["name"]
    return page_file("" if name.endswith(".html") else name)


def as_jpeg(image: Image.Image, side: int) -> bytes:
    """Shrink an image in place to at most `side` pixels, and return it as any browser shows it."""
    image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.getvalue()


def check_parameters(request: Request, known: Collection[str] = ()) -> None:
    """Refuse a parameter in the address that the route would ignore."""
    names = [name for name, _ in request.query_params.multi_items()]
    if unknown := [name for name in names if name not in known]:
        takes = f"only {some(known)}" if known else "none"
        raise HTTPException(400, f"there is no parameter {some(unknown)}: this route takes {takes}")
    if len(set(names)) < len(names):
        raise HTTPException(400, f"{some([max(names, key=names.count)])} is given more than once")


async def _chunks(request: Request) -> AsyncIterator[bytes]:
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


@contextmanager
def _in_time() -> Iterator[None]:
    try:
        with anyio.fail_after(SECONDS_TO_SEND):
            yield
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not come within {SECONDS_TO_SEND} s") from None


async def read_body(request: Request) -> bytes:
    with _in_time():
        return b"".join([chunk async for chunk in _chunks(request)])


class Upload(NamedTuple):
    """A file that has arrived whole, though most of it may lie on the disk."""

    file: IO[bytes]
    name: str

    def image(self) -> ImageBytes:
        """Return it in memory, unless it has too many pixels to be decoded."""
        self.file.seek(0)
        image = ImageBytes(self.file.read(), self.name or "that was sent")
        if pixel_count(image) > MAX_SERVED_PIXELS:
            limit = f"the limit of {MAX_SERVED_PIXELS:,} pixels"
            raise HTTPException(413, f"the image {image} is above {limit}: make it smaller")
        return image


@asynccontextmanager
async def receiving(request: Request, most: int = 1) -> AsyncIterator[list[Upload]]:
    """Yield the body of a request, or the files of its form. A slow one holds up no other."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        with SpooledTemporaryFile(BYTES_IN_MEMORY) as file:
            with _in_time():
                async for chunk in _chunks(request):
                    file.write(chunk)
            yield [Upload(file, "")]
        return
    try:
        with _in_time():
            form = await MultiPartParser(request.headers, _chunks(request)).parse()  # type: ignore[arg-type]
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the form cannot be read: {error}") from error
    try:
        uploads = [each for _, each in form.multi_items() if isinstance(each, UploadFile)]
        if not 0 < len(uploads) <= most:
            wanted = "one image" if most == 1 else f"from 1 to {most} images"
            raise HTTPException(400, f"the form has {counted(len(uploads), 'file')}: send {wanted}")
        if fields := [name for name, each in form.multi_items() if isinstance(each, str)]:
            raise HTTPException(400, f"the form's field {some(fields)} would be ignored")
        yield [Upload(each.file, each.filename or "") for each in uploads]
    finally:
        await form.close()


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turn an error that is about the request's content into its status."""
    try:
        yield
    except FecamError as error:
        status = {BrokenImageError: 400, MissingExtraError: 415}.get(type(error), 422)
        raise HTTPException(status, str(error)) from error
