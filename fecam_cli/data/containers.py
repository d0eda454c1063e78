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

from fecam_cli.data.folders import LayoutError, class_name, listing
from fecam_cli.data.samples import ImageSource, Indices
from fecam_cli.data.splits import by_split, split_named, words
from fecam_cli.errors import some

log = logging.getLogger(__name__)

DEPTH = 3  # as in default/train/0000.parquet


class Container(ABC):
    def __init__(self, path: Path) -> None:
        self.path, self.status = path, path.stat()

    @abstractmethod
    def read(self, members: Iterable["Member"]) -> Iterator[ImageSource]:
        """Each member's image, in a form that any thread can open."""


class Member(NamedTuple):
    """An image in a container."""

    container: Container
    name: str
    start: int  # its row, or its first byte
    size: int = 0

    def __str__(self) -> str:
        return f"{self.container.path}/{self.name}"

    def open(self, mode: Any) -> IO[bytes]:
        (image,) = self.container.read([self])
        assert not isinstance(image, np.ndarray)
        return image.open(mode)

    def stat(self) -> os.stat_result:
        return self.container.status


class Fetched(NamedTuple):
    """A member with its bytes."""

    member: Member
    data: bytes

    def __str__(self) -> str:
        return str(self.member)

    def open(self, mode: Any) -> IO[bytes]:
        return io.BytesIO(self.data)

    def stat(self) -> os.stat_result:
        return self.member.stat()


def _container_of(image: ImageSource) -> Container | None:
    return image.container if isinstance(image, Member) else None


def fetched(images: Iterable[Any]) -> Iterator[ImageSource]:
    """The same images, with each run of members read in one pass over its container."""
    for container, run in groupby(images, _container_of):
        yield from (container.read if container else iter)(run)


def reading_order(images: Sequence[Any]) -> Indices:
    """The positions of the images in the order that reads each container once."""
    if not any(map(_container_of, images[:1])):
        return np.arange(len(images))
    paths = sorted({image.container.path for image in images})
    files = {path: index for index, path in enumerate(paths)}
    starts = np.fromiter((image.start for image in images), np.int64)
    return np.lexsort([starts, np.fromiter((files[i.container.path] for i in images), np.int64)])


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
    """The same images, for shuffled reading: members are copied into one temporary file."""
    if not (images and (source := _container_of(images[0]))):
        return images
    copies, order, spool = list(images), reading_order(images).tolist(), _Spool(source)
    for row, image in zip(order, fetched(images[row] for row in order), strict=True):
        if isinstance(image, Fetched):
            name = os.path.relpath(str(image), spool.path)
            image = Member(spool, name, spool.file.tell(), spool.file.write(image.data))
        copies[row] = image
    return copies


def find_containers(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files with these suffixes at a path, unless they are strays among folders of images."""
    if not path.is_dir():
        return [path] * (path.name.lower().endswith(suffixes) and path.is_file())
    files, image_folders, waiting = list[Path](), 0, [(path, 1)]
    while waiting and image_folders < 2:
        folder, depth = waiting.pop(0)
        found = listing(folder)
        image_folders += bool(found.images)
        files += [file for file in found.others if file.name.lower().endswith(suffixes)]
        waiting += [(inner, depth + 1) for inner in found.folders if depth < DEPTH]
    # Real shards may lie beside one folder of pictures, such as those of a README.
    are_shards = any(split_named(file.name) and re.search(r"\d", file.name) for file in files)
    return files if image_folders <= (1 if are_shards else 0) else []


def container_splits(root: Path, suffixes: tuple[str, ...]) -> list[tuple[Path, str, str]]:
    """Each file to read, with its name in sample ids and its split. Training files come first."""
    if root.is_file():
        return [(root, class_name(root.name), "train")]
    groups = by_split(root, find_containers(root, suffixes))
    if "train" not in groups:
        groups["train"] = groups.pop(None, [])
    if others := groups.pop(None, None):
        log.info("leaving out %s, whose names have no split", some(f.name for f in others))
    for split, own in groups.items():
        # The files of one split differ only from their first number on.
        series = {(f.parent, *words(re.split(r"[-_.]?\d\d", f.stem)[0])): f for f in own[::-1]}
        if len(series) > 1 and by_split(root, own).keys() == {split}:
            raise LayoutError(
                f"{root} has several {split} splits ({some(sorted(series.values()))}): "
                "name the folder or the file of one, or move the others away"
            )
    return [
        (file, class_name(file.relative_to(root).as_posix()), str(split))
        for split in sorted(groups, key=lambda split: split != "train")
        for file in groups[split]
    ]


def distinct_names(names: Iterable[object]) -> list[str]:
    """Class names by number. Those that share a name, as ImageNet's cranes do, get their number."""
    texts = [class_name(str(name)) for name in names]
    counts = Counter(texts)
    return [t if t and counts[t] == 1 else f"{t} ({k})".lstrip() for k, t in enumerate(texts)]
