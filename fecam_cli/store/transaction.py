"""Changing several files of a folder together, or not at all.

New files are written into a temporary folder, with a list of the files to remove. Renaming that
folder to `.next` commits the change. It is then carried out, by this process or by the next.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fecam_cli import interrupts
from fecam_cli.store.files import (
    clear_leftovers,
    explained_writing,
    locked,
    remove,
    replacing,
    sync,
)

NEXT = ".next"
_REMOVALS = ".removals"
_COMMITTED = "The last change is made, but not tidied up: {remedy}; the next command finishes it"
_held: set[tuple[int, Path]] = set()  # by thread


@dataclass(frozen=True)
class Transaction:
    folder: Path
    staging: Path
    removals: list[str] = field(default_factory=list)

    def relative(self, path: Path) -> Path:
        return (path.parent.resolve() / path.name).relative_to(self.folder.resolve())

    def stage(self, path: Path) -> Path:
        """Where to write the file that is to become `path`."""
        staged = self.staging / self.relative(path)
        staged.parent.mkdir(parents=True, exist_ok=True)
        return staged

    def link(self, source: Path, path: Path) -> None:
        """Make `path` a second name of `source`, or a copy where the file system has no links."""
        try:
            os.link(source.resolve(), self.stage(path))
        except OSError:
            shutil.copy2(source, self.stage(path))

    def remove(self, path: Path) -> None:
        """Remove a file or folder, before any new files move in."""
        if os.path.lexists(path):
            self.removals.append(self.relative(path).as_posix())


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Make the changes of the block, if it ends. The caller must be the folder's `sole_writer`."""
    with replacing(folder / NEXT) as staging:
        staging.mkdir()
        yield (change := Transaction(folder, staging))
        if change.removals:
            (staging / _REMOVALS).write_text(json.dumps(change.removals))
    with interrupts.deferred():
        _complete(folder)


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
    if place in _held:  # such as a run directory that is also its own feature store
        yield
        return
    with locked(folder / ".lock"):
        _complete(folder)
        with explained_writing(folder):
            clear_leftovers(folder)
        _held.add(place)
        try:
            yield
        finally:
            _held.remove(place)


def settle(folder: Path) -> None:
    """Complete any change that a killed writer had committed, so that the folder can be read."""
    if (folder / NEXT).exists():
        with sole_writer(folder):
            pass
