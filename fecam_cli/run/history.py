"""What `undo` takes back: the files as they were before each step that changed what was taught.

Files are never changed in place, so a step is a few hard links.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fecam_cli.run.directory import Run
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.transaction import Transaction

MAX_STEPS = 10
MAX_BYTES = 2 * 10**9  # the last step is kept whatever its size
_STEP = "step.json"


@dataclass(frozen=True, kw_only=True)
class HistoryStep:
    description: str  # completes "takes back …"
    kept: list[str]  # paths from the run directory
    absent: list[str]  # those that did not exist yet
    marks: list[str]  # the digests of what classes had been taught, before and after


def _folders(run: Run) -> list[Path]:
    """The folder of each step, oldest first."""
    folders = [
        file.parent for file in run.history.glob(f"*/{_STEP}") if file.parent.name.isdecimal()
    ]
    return sorted(folders, key=lambda folder: int(folder.name))


def last_step(run: Run) -> HistoryStep | None:
    for folder in _folders(run)[-1:]:
        try:
            step = msgspec.json.decode((folder / _STEP).read_bytes(), type=HistoryStep)
        except msgspec.DecodeError as error:
            raise DamagedFileError(folder, error) from error
        if missing := [name for name in step.kept if not (folder / name).is_file()]:
            raise DamagedFileError(folder, f"it lacks {missing[0]}")
        return step
    return None


def copies(run: Run, file: Path) -> list[Path]:
    """The earlier versions of one of the run's files."""
    return [copy for folder in _folders(run) if (copy := folder / file.name).is_file()]


def record(
    run: Run,
    change: Transaction,
    description: str,
    files: Sequence[Path],
    marks: list[str],
    new: Sequence[Path],
) -> None:
    """Keep these files as they are now, and the `new` ones as absent. Old steps may be dropped."""
    earlier = _folders(run)
    folder = run.history / str(int(earlier[-1].name) + 1 if earlier else 1)
    names = {file: change.relative(file).as_posix() for file in (*files, *new)}
    kept = [file for file in files if file.exists()]
    for file in kept:
        change.link(file, folder / names[file])
    step = HistoryStep(
        description=description,
        kept=[names[file] for file in kept],
        absent=[names[file] for file in names if file not in kept],
        marks=marks,
    )
    change.stage(folder / _STEP).write_bytes(msgspec.json.encode(step))

    size = sum(file.stat().st_size for file in kept)
    for age, old in enumerate(reversed(earlier), start=1):
        size += sum(file.stat().st_size for file in old.rglob("*"))
        if age >= MAX_STEPS or size > MAX_BYTES:
            change.remove(old)


def take_back(run: Run, change: Transaction, step: HistoryStep) -> None:
    """Put back the files of the last step, and drop it."""
    *earlier, folder = _folders(run)
    for name in step.kept:
        change.link(folder / name, run.root / name)
    for name in step.absent:
        change.remove(run.root / name)
    change.remove(folder if earlier else run.history)
