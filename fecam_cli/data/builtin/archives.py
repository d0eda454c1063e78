"""Downloading and unpacking. A data set's folder appears whole or not at all."""

import hashlib
import http.client
import logging
import math
import shutil
import tarfile
import tempfile
import time
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fecam_cli.data.builtin.base import Archive
from fecam_cli.errors import FecamError, first_line
from fecam_cli.progress import track

log = logging.getLogger(__name__)

MEGABYTE = 1_000_000
TIMEOUT_SECONDS = 30
ABANDONED_SECONDS = 24 * 3600  # younger scratch folders may belong to a job on another node


def install(archive: Archive, parent: Path, local: Path | None = None) -> Path:
    """Unpack the `local` copy of the archive, or else a download, to its folder in `parent`."""
    target = parent / archive.folder
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with _download_lock(target):
            if not _is_filled(target):
                with _scratch_folder(target) as scratch:
                    file = local or _download(archive, scratch / archive.file, parent)
                    _verify(archive, file, local or archive.url)
                    _unpack(file, scratch / "unpacked")
                    _move_into_place(scratch / "unpacked", target)
    except OSError as error:
        raise FecamError(
            f"cannot unpack {archive.file} in {parent} ({error.strerror or first_line(error)})",
            "name a writable folder with enough room in --data-dir",
        ) from error
    return target


def _is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


@contextmanager
def _download_lock(target: Path) -> Iterator[None]:
    """Spare other jobs the same download. Safety rests on the final rename, not on this lock."""
    lock = FileLock(target.with_name(f".{target.name}.lock"), fallback_to_soft=False)
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a file system without locks
            try:
                held.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("waiting for another job to fetch %s", target)
                held.enter_context(lock.acquire())
        yield


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """Make a temporary folder beside `target`, and remove those that dead jobs left."""
    prefix = f".{target.name}.partial-"
    for leftover in target.parent.glob(prefix + "*"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
        yield Path(folder)


def _download(archive: Archive, file: Path, parent: Path) -> Path:
    """Download the archive to `file`. Messages name `parent`, where the data set will lie."""
    log.info("downloading %s to %s", archive.url, parent)
    with file.open("wb") as output:
        output.writelines(_download_blocks(archive, parent))
    return file


def _download_blocks(archive: Archive, parent: Path) -> Iterator[bytes]:
    """Yield the download in pieces, so that a full disk is not blamed on the network."""
    try:
        with urllib.request.urlopen(str(archive.url), timeout=TIMEOUT_SECONDS) as response:
            total = math.ceil((response.length or 0) / MEGABYTE)
            with track(f"downloading {archive.file}", total, "MB") as advance:
                while block := response.read(MEGABYTE):
                    yield block
                    advance(1)
    except (OSError, http.client.HTTPException) as error:
        raise FecamError(
            f"cannot download {archive.url} ({getattr(error, 'reason', first_line(error))})",
            f"fetch it on a machine with a network and put it in {parent}, or name a folder that "
            "has it with --data-dir",
        ) from error


def _verify(archive: Archive, file: Path, origin: object) -> None:
    """Refuse a file that lacks the archive's checksum. The error names its `origin`."""
    if archive.md5 is None:
        return
    with file.open("rb") as stream:
        md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 != archive.md5:
        raise FecamError(
            f"{origin} has the MD5 checksum {md5}, not {archive.md5}, so it is incomplete or "
            "another edition",
            "download it again, or unpack it yourself if you trust it",
        )


def _unpack(file: Path, folder: Path) -> None:
    """Unpack into `folder`. Both libraries keep every name and link inside it."""
    log.info("unpacking %s", file.name)
    try:
        if file.suffix == ".zip":
            shutil.unpack_archive(file, folder)
        else:
            shutil.unpack_archive(file, folder, filter="data")
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FecamError(f"cannot unpack {file} ({first_line(error)})", "fetch it again") from error


def _move_into_place(unpacked: Path, target: Path) -> None:
    """Rename the unpacked folder, or its top folder of that name, to `target`."""
    top = unpacked / target.name
    try:
        (top if top.is_dir() else unpacked).rename(target)
    except OSError:
        if not _is_filled(target):  # otherwise a job that could not see our lock came first
            raise
