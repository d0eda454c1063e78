"""The steps that `undo` can take back, and those that `redo` can make again.

A step holds some files of the run as they were before it. Files are never changed in place, so
those are hard links. `undo` swaps them with the run's present files, which become a step for
`redo`, and `redo` swaps them back.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.transaction import Transaction

MAX_STEPS = 10
MAX_BYTES = 2 * 10**9  # the last step is kept whatever its size
_STEP_FILE = "step.json"


@dataclass(frozen=True, kw_only=True)
class HistoryStep:
    description: str  # completes "takes back …"
    kept: list[str]  # the files that the step holds, as paths from the run directory
    absent: list[str]  # the files that did not exist yet
    marks: list[str]  # the values of `StatsHeader.added`, before and after the step


@dataclass(frozen=True)
class Stack:
    """Steps in numbered folders. The highest number is the next to be used."""

    folder: Path

    def step_folders(self) -> list[Path]:
        """Return the folder of each step, oldest first."""
        folders = [file.parent for file in self.folder.glob(f"*/{_STEP_FILE}")]
        numbered = [folder for folder in folders if folder.name.isdecimal()]
        return sorted(numbered, key=lambda folder: int(folder.name))

    def top(self) -> HistoryStep | None:
        """Return the newest step, if there is any."""
        folders = self.step_folders()
        if not folders:
            return None
        folder = folders[-1]
        try:
            step = msgspec.json.decode((folder / _STEP_FILE).read_bytes(), type=HistoryStep)
        except msgspec.DecodeError as error:
            raise DamagedFileError(folder, error) from error
        for name in step.kept:
            if not (folder / name).is_file():
                raise DamagedFileError(folder, f"it lacks {name}")
        return step

    def copies_of(self, file: Path) -> list[Path]:
        """Return the versions that the steps hold of a file that lies at the top of the run."""
        copies = (folder / file.name for folder in self.step_folders())
        return [copy for copy in copies if copy.is_file()]

    def push(
        self,
        change: Transaction,
        description: str,
        marks: list[str],
        files: Sequence[Path],
        to_delete: Collection[Path] = (),
    ) -> None:
        """Add a step that restores `files` as they are now, and deletes `to_delete`."""
        earlier = self.step_folders()
        folder = self.folder / str(int(earlier[-1].name) + 1 if earlier else 1)
        kept, absent = [], []
        for file in dict.fromkeys([*files, *to_delete]):
            name = change.relative(file).as_posix()
            if file.exists() and file not in to_delete:
                change.link(file, folder / name)
                kept.append(name)
            else:
                absent.append(name)
        step = HistoryStep(description=description, kept=kept, absent=absent, marks=marks)
        change.stage(folder / _STEP_FILE).write_bytes(msgspec.json.encode(step))

    def move_top_to(self, other: "Stack", change: Transaction) -> None:
        """Put the newest step's files back into the run, and keep the present ones in `other`."""
        step, folder, root = self.top(), self.step_folders()[-1], change.folder
        assert step is not None
        present = [root / name for name in step.kept + step.absent]
        other.push(change, step.description, step.marks, present)
        for name in step.kept:
            change.link(folder / name, root / name)
        for name in step.absent:
            change.remove(root / name)
        change.remove(folder)


class History:
    def __init__(self, folder: Path) -> None:
        self.done, self.undone = Stack(folder), Stack(folder / "undone")

    def record(
        self,
        change: Transaction,
        description: str,
        marks: list[str],
        files: Sequence[Path],
        to_delete: Collection[Path],
    ) -> None:
        """Add a step for `undo`, which ends `redo`."""
        self.done.push(change, description, marks, files, to_delete)
        change.remove(self.undone.folder)

    def drop_oldest(self, change: Transaction, files: Sequence[Path]) -> None:
        """Drop the steps that lie beyond the limits, once a step with `files` is added."""
        size = sum(file.stat().st_size for file in files if file.exists())
        for age, folder in enumerate(reversed(self.done.step_folders()), start=1):
            size += sum(file.stat().st_size for file in folder.rglob("*"))
            if age >= MAX_STEPS or size > MAX_BYTES:
                change.remove(folder)
