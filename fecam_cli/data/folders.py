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
SIDECAR_SUFFIXES = (".txt", ".md", ".csv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".html")
JUNK = {
    *("__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin"),
    *(".ipynb_checkpoints", "__pycache__", "lost+found", "system volume information", "recycler"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),  # of a NAS
    *("network trash folder", "temporary items"),
}
# What labelling tools call the folder of the images that have no label.
NO_LABEL = {"no_label", "unlabeled", "unlabelled", "_unlabeled"}
PLACEHOLDER_LABELS = {"-1", "0", "?", "unknown"}  # competitions hide their test labels with these
# A file by which a user says that each folder of images beside or below it is a class.
AS_THEY_ARE = "fecam-classes.txt"


class LayoutError(FecamError):
    """Files do not lie where they should. `expecting` adds the layout that was expected."""


@contextmanager
def expecting(layout: str) -> Iterator[None]:
    """Add the expected `layout` to the end of any `LayoutError` that the block raises."""
    try:
        yield
    except LayoutError as error:
        if not layout:
            raise
        shown = f"\nExpected layout:\n{textwrap.indent(layout, '  ')}"
        if error.remedy:
            raise type(error)(error.cause, error.remedy + shown) from error
        raise type(error)(error.cause + shown) from error


class Entries(NamedTuple):
    """What lies directly in a folder, by name, without hidden entries and junk."""

    folders: list[Path]
    images: list[Path]
    others: list[Path]


def class_name(text: str) -> str:
    """Return a name in one spelling: with composed accents, and bytes outside UTF-8 escaped."""
    return unicodedata.normalize("NFC", text).encode(errors="backslashreplace").decode()


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _scan(folder: Path, wanted: Callable[[os.DirEntry[str]], object]) -> list[os.DirEntry[str]]:
    """Return a folder's `wanted` entries by name, without hidden ones and junk."""
    try:
        with os.scandir(folder) as scan:
            kept = filter(wanted, scan)
            entries = [e for e in kept if not (e.name.startswith(".") or is_junk(e.name))]
    except (FileNotFoundError, NotADirectoryError):
        entries = []
    except OSError as error:
        raise FecamError(
            f"cannot list {folder} ({error.strerror})", "check its permissions, or move it away"
        ) from error
    return sorted(entries, key=lambda entry: (class_name(entry.name), entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether an entry is a folder, or a link that leads to one."""
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()


def subfolders(folder: Path) -> list[Path]:
    """Return the folders that `listing` gives, without the cost of sorting the files too."""
    return [folder / entry.name for entry in _scan(folder, _is_folder)]


def listing(folder: Path) -> Entries:
    """Return the folders, images and other files in a folder; none if it does not exist."""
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
    """Return the images at any depth in a folder, or the path itself if it is a file."""
    if not path.is_dir():
        return [path]
    folders = [found for _, found in walk(path)]
    note_passed_over([file for found in folders for file in found.others])
    return [file for found in folders for file in found.images]


def note_passed_over(files: list[Path]) -> None:
    """Log the files that are left out, except notes and metadata, which nobody takes for images."""
    unexpected = [path for path in files if not path.name.lower().endswith(SIDECAR_SUFFIXES)]
    if unexpected:
        count = counted(len(unexpected), "file")
        log.info("passed over %s of other types than images: %s", count, some(unexpected, 3))


def class_folders(root: Path) -> dict[str, list[Path]]:
    """Return the images of each folder below `root`, by the folder's path from there."""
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
        note_passed_over(passed_over)
    check_class_count(len(classes), root)
    return classes


def are_classes_confirmed(root: Path) -> bool:
    """Return whether the user has said that the folders below `root` are the classes."""
    return (root / AS_THEY_ARE).exists()


def how_to_confirm_classes(root: Path) -> str:
    """Return the end of a remedy, for folders that might or might not be the classes."""
    return f"If each folder is a class as it is, say so with an empty file {root / AS_THEY_ARE}"


def check_no_loose_images(root: Path) -> None:
    """Refuse images that lie directly in `root`, and so have no class."""
    if loose := listing(root).images:
        raise LayoutError(
            f"{root} has {counted(len(loose), 'image')} outside any class folder "
            f"({some((path.name for path in loose), 3)})",
            "put them in a folder for each class. To teach them as one class instead, use "
            "`fecam add --label NAME`",
        )


def is_junk(name: str) -> bool:
    """Return whether a file or folder is one that systems and tools leave behind."""
    return name.startswith("._") or name.lower() in JUNK


def walk(
    folder: Path, depth: float = math.inf, parts: tuple[str, ...] = (), above: tuple[Path, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Entries]]:
    """Yield each folder from this one down: its path from the start as parts, and its entries.

    Links are followed, for at most `depth` levels. A caller may take folders out of the entries,
    which are then not visited. `parts` and `above` serve the recursion.
    """
    real = folder.resolve()
    if any(visited.is_relative_to(real) for visited in above):  # a link that leads back up
        return
    found = listing(folder)
    yield parts, found
    if depth > 0:
        for child in found.folders:
            yield from walk(child, depth - 1, (*parts, child.name), (*above, real))
