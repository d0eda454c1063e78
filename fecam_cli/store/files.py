"""Writing that no kill, full disk or second writer can turn into a damaged file."""

import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fecam_cli.errors import FecamError, first_line
from fecam_cli.version import __version__

log = logging.getLogger(__name__)

_TEMPORARY = ".*.fecam-tmp"
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524}  # 524: Cray's ENOTSUPP
_LEASE_SECONDS = 60
_held: set[Path] = set()
_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some of your quota",
    errno.EFBIG: "raise the limit on file size",
    errno.EROFS: "choose a folder that you may write to",
    errno.EACCES: "choose a folder that you may write to",
    errno.EPERM: "choose a folder that you may write to",
}
_ALTERNATIVES = {  # a damaged file cannot say which command made it
    "fecam extract --force": " or `fecam import --force`",
    "fecam fit --force": ", or remove it and `fecam add` the photos again",
}


@contextmanager
def explained_writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into one clear message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # HDF5 reports a failure at closing time as a RuntimeError, with the number in its text.
        quoted = re.search(r"errno = (\d+)", str(error))
        number = getattr(error, "errno", None) or (quoted and int(quoted[1]))
        if not number:
            raise
        remedy = _REMEDIES.get(number, "check the path")
        raise FecamError(
            f"cannot write {path}: {os.strerror(number)}. Earlier results are intact: "
            f"{remedy}, then run the command again"
        ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system can sync a folder
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name. The file or folder made there becomes `path` if the block ends."""
    temporary = path.with_name(_TEMPORARY.replace("*", f"{path.name}.{secrets.token_hex(4)}"))
    try:
        with explained_writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            for each in [*temporary.glob("*"), temporary]:
                _sync(each)
            temporary.replace(path)
            _sync(path.parent)
    finally:
        with suppress(OSError):
            remove(temporary)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock called `path`, after waiting for any other holder."""
    import filelock

    def acquire(lock: filelock.BaseFileLock) -> filelock.BaseFileLock:
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            log.info("Waiting for another fecam command that is writing to %s", path.parent)
            lock.acquire(poll_interval=0.2)
        return lock

    with explained_writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = acquire(filelock.FileLock(path, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            # A lease is renewed while its holder lives, so a killed job's lease runs out.
            lease = filelock.SoftFileLease(f"{path}-lease", lease_duration=_LEASE_SECONDS)
            lock = acquire(lease)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Take turns with other writers in `folder`, and clear away what killed ones left."""
    place = folder.resolve()
    if place in _held:  # a run directory that is also its own feature store
        yield
        return
    with locked(folder / ".lock"):
        for leftover in folder.glob(_TEMPORARY):
            remove(leftover)
        _held.add(place)
        try:
            yield
        finally:
            _held.remove(place)


class DamagedFileError(FecamError):
    def __init__(self, path: Path, cause: BaseException | str, command: str) -> None:
        self.command = command
        reason = cause if isinstance(cause, str) else first_line(cause)
        super().__init__(
            f"{path} is damaged or is not fecam's ({reason}): "
            f"restore it from a copy, or make it anew with `{command}`"
            + _ALTERNATIVES.get(command, "")
        )


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise FecamError(
            f"{path} has format version {found}, and fecam {__version__} reads up to {known}: "
            "upgrade fecam"
        )
