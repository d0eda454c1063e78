"""Writing that no kill, full disk or second writer can turn into a damaged file."""

import errno
import glob
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fecam_cli.errors import FecamError, first_line
from fecam_cli.version import __version__

log = logging.getLogger(__name__)

_TEMPORARY = ".{}.{}.fecam-tmp"
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524}  # 524: Cray's ENOTSUPP
_IN_USE = (5, 32)  # what Windows says of a file that is open elsewhere
_LEASE_SECONDS = 60
_UNCHANGED = "This step changed nothing: {remedy}, then run the command again"
_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some of your quota",
    errno.EFBIG: "raise the limit on file size",
    errno.EROFS: "choose a folder that you may write to",
    errno.EACCES: "choose a folder that you may write to",
    errno.EPERM: "choose a folder that you may write to",
}


class CannotWriteError(FecamError):
    """The system refuses a write."""


@contextmanager
def explained_writing(path: Path, outcome: str = _UNCHANGED) -> Iterator[None]:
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
        if getattr(error, "winerror", None) in _IN_USE:
            remedy = f"close any program that has its files open, or {remedy}"
        outcome = outcome.format(remedy=remedy)
        raise CannotWriteError(f"cannot write {path}: {os.strerror(number)}. {outcome}") from error


def sync(path: Path) -> None:
    """Have the system write a file or a folder's entries to the disk."""
    # Not every system can open or sync a folder, and Windows syncs only what is open for writing.
    is_folder = path.is_dir()
    with suppress(OSError) if is_folder else nullcontext():
        try:
            descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        except PermissionError:  # a link to a read-only file, which is on the disk already
            return
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_tree(path: Path) -> None:
    """Have the system write a file, or a folder with all that it holds, to the disk."""
    for each in [*path.rglob("*"), path]:
        sync(each)


def temporary_name(path: Path) -> Path:
    """Return a new name beside `path`, which `clear_leftovers` will recognize."""
    return path.with_name(_TEMPORARY.format(path.name, secrets.token_hex(4)))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def locate(run_dir: Path, path: Path) -> Path:
    """Return where a file is now, if it is gone from `path` because it has moved with its run."""
    if os.path.exists(path) or not path.is_absolute():  # noqa: PTH110 (Path's own may raise)
        return path
    tails = (Path(*path.parts[start:]) for start in range(1, len(path.parts)))
    return next(filter(os.path.exists, (run_dir.resolve() / tail for tail in tails)), path)


def clear_leftovers(folder: Path, name: str = "*") -> None:
    """Remove the temporary files that killed writers left."""
    for leftover in folder.glob(_TEMPORARY.format(name, "*")):
        remove(leftover)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name. The file or folder made there becomes `path` if the block ends."""
    temporary = temporary_name(path)
    with explained_writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            clear_leftovers(path.parent, glob.escape(path.name))
            yield temporary
            sync_tree(temporary)
            temporary.replace(path)
        except BaseException:
            with suppress(OSError):
                remove(temporary)
            raise
    sync(path.parent)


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


class DamagedFileError(FecamError):
    """A file fails its checks. The remedy depends on the whole run, so `Run` adds it."""

    def __init__(self, path: Path, cause: BaseException | str, owner: str | None = None) -> None:
        self.path, self.owner = path, owner  # the class whose moments are damaged, if any
        reason = cause if isinstance(cause, str) else first_line(cause)
        super().__init__(f"{path} is damaged or is not fecam's ({reason})")


def check_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise FecamError(
            f"{path} has format version {found}, and fecam {__version__} reads up to {known}",
            "upgrade fecam",
        )
