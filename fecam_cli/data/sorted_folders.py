"""The names in a folder that `sort` writes and `add` reads, and the photos of a heap."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from fecam_cli.data.folders import JUNK, NO_LABEL, Entries, walk
from fecam_cli.errors import FecamError

LIST, SHEET = "fecam-sort.csv", "fecam-sort.html"
UNSURE = "unsure"
LONGEST_NAME = 255  # bytes, of a file or a folder

# What some file system refuses or drops, what would hide a folder, and what reads as an escape.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^[. ]|[. ]$|%(?=[0-9A-Fa-f]{2})')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")  # names that Windows keeps


def new_group_folder(number: int) -> str:
    return f"new-{number}"


def awaits_a_name(folder: str) -> bool:
    """Return whether a folder is one in which `sort` puts photos of no known class."""
    return bool(re.fullmatch(rf"({UNSURE}|new-[1-9]\d?\d?)(/.*)?", folder, re.DOTALL))


def was_written_by_sort(folder: Path) -> bool:
    return (folder / LIST).exists() or (folder / SHEET).exists()


def _escaped(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode())


def _folder_part(part: str) -> str:
    lower = part.casefold()
    part = _UNSAFE.sub(lambda found: _escaped(found[0]), part)
    is_kept = (
        lower in {*JUNK, *NO_LABEL, LIST, SHEET} or awaits_a_name(lower) or _DEVICE.fullmatch(lower)
    )
    return _escaped(part[0]) + part[1:] if is_kept and part[0] != "%" else part


def folders_of_classes(names: Iterable[str]) -> dict[str, str]:
    """Return a folder for each class that any system can hold, and `class_of_folder` reads back.

    That is nearly always its name. Other characters are written as in a URL, such as %3A for ":".
    """
    folders, taken = {}, set()
    for name in names:
        parts = name.split("/")
        folder = "/".join(map(_folder_part, parts if all(parts) else [name]))
        if folder.casefold() in taken:  # macOS and Windows would make one folder of the two
            folder = _escaped(name)
        if any(len(part.encode()) > LONGEST_NAME for part in folder.split("/")):
            raise FecamError(f"the class '{name}' has too long a name for a folder", "rename it")
        folders[name] = folder
        taken.add(folder.casefold())
    return folders


def class_of_folder(folder: str) -> str:
    return unquote(folder)


def heap_files(folder: Path, run_dir: Path) -> Entries:
    """Return the files at any depth in a folder, less those of the run and of an earlier `sort`.

    The result's `folders` are those that were left out.
    """
    found, own = Entries([], [], []), run_dir.resolve()
    for _, entries in walk(folder):
        left_out = [f for f in entries.folders if was_written_by_sort(f) or f.resolve() == own]
        entries.folders[:] = [each for each in entries.folders if each not in left_out]
        found.folders.extend(left_out)
        found.images.extend(entries.images)
        found.others.extend(entries.others)
    return found
