"""Changing several files of a folder together, or not at all.

New files are written into a temporary folder, with a list of the files to remove. Renaming that
folder to `.next` commits the change. It is then carried out, by this process or by the next.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fecam_cli import interrupts
from fecam_cli.errors import FecamError
from fecam_cli.store.files import (
    clear_leftovers,
    explained_writing,
    locked,
    remove,
    sync,
    sync_tree,
    temporary_name,
)

NEXT = ".next"
_REMOVALS = ".removals"
_COMMITTED = "The last change is made, but not tidied up: {remedy}; the next command finishes it"
_locks_held: set[tuple[int, Path]] = set()  # each thread's id, with the folder that it has locked


class Transaction:
    """A change to some files of a folder. The caller must be that folder's `sole_writer`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._staging = folder, temporary_name(folder / NEXT)
        self._removals: list[str] = []
        self.is_committed = False
        with explained_writing(folder):
            self._staging.mkdir(parents=True)

    @property
    def has_changes(self) -> bool:
        return bool(self._removals) or any(self._staging.iterdir())

    def relative(self, path: Path) -> Path:
        """Return the path of a file from the folder. The file itself may be a link."""
        real, folder = path.parent.resolve() / path.name, self.folder.resolve()
        if not real.is_relative_to(folder):
            raise FecamError(
                f"a link leads from {self.folder} to {real.parent}, and files in two places cannot "
                "be changed in one step",
                "replace the link by the folder itself",
            )
        return real.relative_to(folder)

    def stage(self, path: Path) -> Path:
        """Return where to write the file that is to become `path`."""
        staged = self._staging / self.relative(path)
        staged.parent.mkdir(parents=True, exist_ok=True)
        return staged

    def latest(self, path: Path) -> Path:
        """Return the file that is to become `path` if one is written already, and else `path`."""
        staged = self._staging / self.relative(path)
        return staged if staged.exists() else path

    def link(self, source: Path, path: Path) -> None:
        """Make `path` a second name of `source`, or a copy where the file system has no links."""
        try:
            os.link(source.resolve(), self.stage(path))
        except OSError:
            shutil.copy2(source, self.stage(path))

    def remove(self, path: Path) -> None:
        """Remove a file or folder, before any new files move in."""
        if os.path.lexists(path):
            self._removals.append(self.relative(path).as_posix())

    def commit(self) -> None:
        """Make the change. A signal that comes meanwhile waits until it is complete."""
        with explained_writing(self.folder):
            if self._removals:
                (self._staging / _REMOVALS).write_text(json.dumps(self._removals))
            sync_tree(self._staging)
        with interrupts.deferred():
            with explained_writing(self.folder):
                self._staging.replace(self.folder / NEXT)
            self.is_committed = True
            sync(self.folder)
            _complete(self.folder)

    def discard(self) -> None:
        """Delete what was staged. After `commit`, nothing of that is left."""
        if not self.is_committed:
            with suppress(OSError):  # the next writer clears it
                remove(self._staging)


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Yield a transaction, and commit it if the block ends without an error."""
    change = Transaction(folder)
    try:
        with explained_writing(folder):
            yield change
        change.commit()
    finally:
        change.discard()


def _complete(folder: Path) -> None:
    """Carry out a committed change. Stopped at any point, this can be run again."""
    staging = folder / NEXT
    if not staging.exists():
        return
    with explained_writing(folder, _COMMITTED):
        if (removals := staging / _REMOVALS).exists():
            for name in json.loads(removals.read_text()):
                remove(folder / name)
            removals.unlink()
            sync(staging)  # or a power cut could bring the list back after the files have moved
        files = [path for path in staging.rglob("*") if path.is_file()]
        targets = [folder / path.relative_to(staging) for path in files]
        for path, target in zip(files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        for parent in {target.parent for target in targets}:
            sync(parent)
        remove(staging)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Take turns with other writers in `folder`, and finish or clear what killed ones left."""
    place = threading.get_ident(), folder.resolve()
    if place in _locks_held:  # such as a run directory that is also its own feature store
        yield
        return
    with locked(folder / ".lock"):
        _complete(folder)
        with explained_writing(folder):
            clear_leftovers(folder)
        _locks_held.add(place)
        try:
            yield
        finally:
            _locks_held.remove(place)


def settle(folder: Path) -> None:
    """Complete any change that a killed writer had committed, so that the folder can be read."""
    if (folder / NEXT).exists():
        with sole_writer(folder):
            pass
