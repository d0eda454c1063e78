"""Files that hold many images, such as Parquet files and tar shards. They are read in place.

Such a file is quick to read only from front to back, so its images are fetched in that order.
"""

import io
import logging
import os
import re
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fecam_cli.data.folders import LayoutError, class_name, listing, walk
from fecam_cli.data.patterns import expand_pattern, is_pattern, pattern_folder
from fecam_cli.data.samples import ImageSource, Indices
from fecam_cli.data.splits import by_split, split_named, words
from fecam_cli.errors import some

log = logging.getLogger(__name__)

DEPTH = 3  # of the folders that are searched, as in default/train/0000.parquet


class Container(ABC):
    """A file that holds many images."""

    def __init__(self, path: Path) -> None:
        self.path, self.status = path, path.stat()

    @abstractmethod
    def read(self, members: Iterable["Member"]) -> Iterator[ImageSource]:
        """Yield each member's image, in a form that any thread can open."""


class Member(NamedTuple):
    """An image in a container."""

    container: Container
    name: str
    start: int  # its row, or its first byte
    size: int = 0

    def __str__(self) -> str:
        return f"{self.container.path}/{self.name}"

    def open(self, mode: Any) -> IO[bytes]:
        """Read this one image from its container, and return its bytes as a file."""
        (image,) = self.container.read([self])
        assert not isinstance(image, np.ndarray)
        return image.open(mode)

    def stat(self) -> os.stat_result:
        return self.container.status


class Fetched(NamedTuple):
    """A member whose bytes have been read into memory."""

    member: Member
    data: bytes

    def __str__(self) -> str:
        return str(self.member)

    def open(self, mode: Any) -> IO[bytes]:
        return io.BytesIO(self.data)

    def stat(self) -> os.stat_result:
        return self.member.stat()


def _container_of(image: ImageSource) -> Container | None:
    """Return the container that an image lies in, or None for any other image."""
    return image.container if isinstance(image, Member) else None


def fetched(images: Iterable[Any]) -> Iterator[ImageSource]:
    """Yield the images, with neighbouring members of a container read in one pass over it."""
    for container, neighbours in groupby(images, _container_of):
        if container:
            yield from container.read(neighbours)
        else:
            yield from neighbours


def reading_order(images: Sequence[Any]) -> Indices:
    """Return the positions of the images in the order that reads each container once."""
    if not len(images) or _container_of(images[0]) is None:
        return np.arange(len(images))
    paths = sorted({image.container.path for image in images})
    numbers = {path: number for number, path in enumerate(paths)}
    files = np.fromiter((numbers[image.container.path] for image in images), np.int64)
    starts = np.fromiter((image.start for image in images), np.int64)
    return np.lexsort([starts, files])


class _Spool(Container):
    """A temporary file of images. It has no name, so it goes however the process ends."""

    def __init__(self, source: Container) -> None:
        super().__init__(source.path.parent)
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        for member in members:
            with self.lock:
                self.file.seek(member.start)
                data = self.file.read(member.size)
            yield Fetched(member, data)


def spooled(images: list[ImageSource]) -> list[ImageSource]:
    """Return the images ready for shuffled reading: members are copied to one temporary file."""
    source = _container_of(images[0]) if images else None
    if source is None:
        return images
    spool = _Spool(source)
    copies = list(images)
    order = reading_order(images).tolist()
    for row, image in zip(order, fetched(images[row] for row in order), strict=True):
        if isinstance(image, Fetched):
            name = os.path.relpath(str(image), spool.path)
            start = spool.file.tell()
            size = spool.file.write(image.data)
            image = Member(spool, name, start, size)
        copies[row] = image
    return copies


def find_containers(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files with these suffixes at a path, unless they are strays among images."""
    if not path.is_dir():
        if not path.name.lower().endswith(suffixes):
            return []
        if is_pattern(path):
            return expand_pattern(path)
        return [path] if path.is_file() else []
    files: list[Path] = []
    image_folders = 0
    waiting = [(path, 1)]
    while waiting and image_folders < 2:
        folder, depth = waiting.pop(0)
        found = listing(folder)
        if found.images:
            image_folders += 1
        files += [file for file in found.others if file.name.lower().endswith(suffixes)]
        if depth < DEPTH:
            waiting += [(inner, depth + 1) for inner in found.folders]
    # Real shards may lie beside one folder of pictures, such as those of a README.
    of_splits = [file for file in files if split_named(file.name)]
    if any(re.search(r"\d", file.name) for file in of_splits):
        return files if image_folders <= 1 else []
    if files and not of_splits:  # it may be a backup beside photos that lie deeper
        return [] if any(found.images for _, found in walk(path)) else files
    return [] if image_folders else files


def _series_of(file: Path) -> tuple[object, ...]:
    """Return what the files of one split share: their folder, and their name up to its number."""
    before_number = re.split(r"[-_.]?\d\d", file.stem)[0]
    return (file.parent, *words(before_number))


def _splits_of_pattern(pattern: Path) -> dict[str | None, list[Path]]:
    """Return a pattern's files by split. Those of a single split are read as a single file is."""
    files = expand_pattern(pattern)
    groups = by_split(pattern_folder(pattern), files)
    if len(groups) == 1:
        return {"train": files}
    if None in groups or "train" not in groups:
        raise LayoutError(
            f"cannot tell which files of {pattern} are for training",
            "name the files of one split, or have train, val or test in the name of each",
        )
    return groups


def _splits_of_folder(root: Path, suffixes: tuple[str, ...]) -> dict[str | None, list[Path]]:
    """Return a folder's containers by split. Those of no split stand in for training."""
    groups = by_split(root, find_containers(root, suffixes))
    if "train" not in groups:
        groups["train"] = groups.pop(None, [])
    if others := groups.pop(None, None):
        log.info("leaving out %s, whose names have no split", some(f.name for f in others))
    for split, own in groups.items():
        series = {_series_of(file): file for file in reversed(own)}  # the first file of each
        if len(series) > 1 and by_split(root, own).keys() == {split}:
            raise LayoutError(
                f"{root} has several {split} splits ({some(sorted(series.values()))})",
                "name the folder or the file of one, or move the others away",
            )
    return groups


def container_splits(root: Path, suffixes: tuple[str, ...]) -> list[tuple[Path, str, str]]:
    """Return each file to read, its name in sample ids and its split, training files first."""
    if root.is_file():
        return [(root, class_name(root.name), "train")]
    if is_pattern(root):
        root, groups = pattern_folder(root), _splits_of_pattern(root)
    else:
        groups = _splits_of_folder(root, suffixes)
    return [
        (file, class_name(file.relative_to(root).as_posix()), str(split))
        for split in sorted(groups, key=lambda split: split != "train")
        for file in groups[split]
    ]


def distinct_names(names: Iterable[object]) -> list[str]:
    """Return class names, with the class's number added to any that is empty or repeated.

    ImageNet, for one, has two classes called "crane".
    """
    texts = [class_name(str(name)) for name in names]
    counts = Counter(texts)
    return [
        text if text and counts[text] == 1 else f"{text} ({number})".lstrip()
        for number, text in enumerate(texts)
    ]
