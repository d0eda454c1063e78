"""Finding images in folders. A folder that directly holds images is a class."""

import logging
import math
import os
import textwrap
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fecam_cli.errors import FecamError, counted, some
from fecam_cli.limits import check_class_count

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp"),
    *(".heic", ".heif", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
SIDECAR_SUFFIXES = (".txt", ".md", ".csv", ".json", ".jsonl", ".xml", ".xmp", ".aae")
JUNK = {
    *("__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin"),
    *(".ipynb_checkpoints", "lost+found", "@eadir"),
}


class LayoutError(FecamError):
    """Files do not lie where they should. `expecting` adds the layout that was expected."""


@contextmanager
def expecting(layout: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        shown = f"\nExpected layout:\n{textwrap.indent(layout, '  ')}" * bool(layout)
        raise type(error)(f"{error}{shown}") from error


class Entries(NamedTuple):
    """What lies directly in a folder, by name, without hidden entries and junk."""

    folders: list[Path]
    images: list[Path]
    others: list[Path]


def class_name(text: str) -> str:
    """One spelling for composed and decomposed accents, with bytes that are not UTF-8 escaped."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _scan(folder: Path, wanted: Callable[[os.DirEntry[str]], object]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            kept = filter(wanted, scan)
            entries = [e for e in kept if not (e.name.startswith(".") or _is_junk(e.name))]
    except (FileNotFoundError, NotADirectoryError):
        entries = []
    except OSError as error:
        raise FecamError(
            f"cannot list {folder} ({error.strerror}): check its permissions, or move it away"
        ) from error
    return sorted(entries, key=lambda entry: (class_name(entry.name), entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def subfolders(folder: Path) -> list[Path]:
    """The folders of `listing`, without the cost of sorting the files beside them."""
    return [folder / entry.name for entry in _scan(folder, _is_folder)]


def listing(folder: Path) -> Entries:
    """The entries of a folder; none if there is no such folder."""
    found = Entries([], [], [])
    for entry in _scan(folder, bool):
        path, is_link = folder / entry.name, entry.is_symlink()
        if _is_folder(entry):
            found.folders.append(path)
        elif is_image_name(entry.name) and (is_link or entry.is_file()):
            found.images.append(path)  # a dangling link too, to be reported as broken
        else:
            found.others.append(path)
    return found


def images_below(path: Path) -> list[Path]:
    """The file itself, or the images at any depth in the folder."""
    if _is_junk(path.name):  # as a shell's * brings in
        return []
    if not path.is_dir():
        return [path]
    folders = [found for _, found in walk(path)]
    _note_passed_over([file for found in folders for file in found.others])
    return [file for found in folders for file in found.images]


def _note_passed_over(files: list[Path]) -> None:
    if files := [path for path in files if not path.name.lower().endswith(SIDECAR_SUFFIXES)]:
        count = counted(len(files), "file")
        log.info("passed over %s of other types than images: %s", count, some(files, 3))


def class_folders(root: Path) -> dict[str, list[Path]]:
    """The images of each folder below `root`, named by its path from there."""
    classes: dict[str, list[Path]] = {}
    empty, passed_over = [], []
    for parts, found in walk(root):
        name = class_name("/".join(parts))
        passed_over += found.others
        if found.images and parts:
            if name in classes:
                log.warning(
                    "two folders in %s spell '%s' differently: they are one class", root, name
                )
            classes.setdefault(name, []).extend(found.images)
        elif parts and not found.folders:
            empty.append(name)
    if empty and classes:
        log.warning("left out folders without images in %s: %s", root, some(empty))
    if classes:
        _note_passed_over(passed_over)
    check_class_count(len(classes), root)
    return classes


def check_no_loose_images(root: Path) -> None:
    if loose := listing(root).images:
        raise LayoutError(
            f"{root} has {counted(len(loose), 'image')} outside any class folder "
            f"({some((path.name for path in loose), 3)}): "
            f"move each image into the folder of its class, or out of {root}. "
            "To add images as one class, use --label NAME"
        )


def _is_junk(name: str) -> bool:
    return name.startswith("._") or name.lower() in JUNK


def walk(
    folder: Path, depth: float = math.inf, parts: tuple[str, ...] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Entries]]:
    """Each folder from this one down, with its path from the start. Links are followed."""
    real = folder.resolve()
    if any(visited.is_relative_to(real) for visited in above):  # a link that leads back up
        return
    found = listing(folder)
    yield parts, found
    for child in found.folders if depth else ():
        yield from walk(child, depth - 1, (*parts, child.name), (*above, real))
