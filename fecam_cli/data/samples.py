"""A sample as a reader lists it, and the table of samples that all other code works on."""

import io
import os
import zlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from fecam_cli.limits import check_class_count
from fecam_cli.records import Task

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]

SIZE_MULTIPLIER = 0x9E3779B97F4A7C15  # large and odd, so a new size cannot cancel a new time
COLUMNS = ("ids", "labels", "domains", "images", "file_signatures", "fingerprints", "row_digests")


class ImageFile(Protocol):
    """Where an image's bytes lie: a `Path`, or a reader's own handle on a part of a file."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...
    def stat(self) -> os.stat_result: ...


@dataclass(frozen=True)
class ImageBytes:
    """An `ImageFile` in memory. Messages call it by its `name`."""

    data: bytes
    name: str

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return io.BytesIO(self.data)

    def stat(self) -> os.stat_result:
        raise FileNotFoundError(self.name)

    def __str__(self) -> str:
        return self.name


ImageSource = ImageFile | Pixels


class Sample(NamedTuple):
    """One image with its label, as a reader lists it."""

    id: str  # a path from the data set's root with "/", or the row number in an array
    image: ImageSource
    label: str  # empty where the data gives none
    split: str = "train"  # or "test" or "val"
    domain: str | None = None
    number: int | None = None  # of the class, where the data numbers its classes


def file_signature(image: ImageSource) -> int:
    """Return a number that changes when the image does, without decoding it; 0 if missing."""
    if isinstance(image, np.ndarray):
        return zlib.crc32(image.tobytes())
    try:
        status = image.stat()
    except OSError:
        return 0
    return (status.st_size * SIZE_MULTIPLIER + status.st_mtime_ns) % 2**64


def encode(texts: Iterable[str]) -> NDArray[np.bytes_]:
    """Return texts as an array of UTF-8 bytes, which is how sample ids are held."""
    return np.array([text.encode(errors="backslashreplace") for text in texts], dtype=np.bytes_)


def _positions(values: Iterable[str], names: Sequence[str]) -> Indices:
    """Return the position of each value in `names`."""
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[value] for value in values], np.int64)


@dataclass(frozen=True, kw_only=True)
class Samples:
    """The samples of one split, as columns."""

    class_names: list[str]  # in the order of the original labels
    domain_names: list[str] = field(default_factory=list)  # in the order in which they are learned
    ids: NDArray[np.bytes_]  # in UTF-8
    labels: Indices  # positions in `class_names`
    domains: Indices | None = None  # positions in `domain_names`
    images: NDArray[np.object_] | None = None  # each an `ImageSource`; a feature store has none
    file_signatures: NDArray[np.uint64] | None = None
    fingerprints: NDArray[np.uint64] | None = None  # hashes of the network's input
    row_digests: NDArray[np.uint64] | None = None  # hashes of features that were imported

    @classmethod
    def of(
        cls,
        rows: Sequence[Sample],
        class_names: Sequence[str] = (),
        domain_names: Sequence[str] = (),
    ) -> Self:
        """Return the table of these samples. Without `class_names`, classes keep their order."""
        class_names = list(class_names or dict.fromkeys(row.label for row in rows))
        check_class_count(len(class_names), "the input")
        domains = [row.domain for row in rows if row.domain and domain_names]
        return cls(
            class_names=class_names,
            domain_names=list(domain_names),
            ids=encode(row.id for row in rows),
            labels=_positions((row.label for row in rows), class_names),
            domains=_positions(domains, domain_names) if domains else None,
            images=np.fromiter((row.image for row in rows), object, len(rows)),
        )

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def by_class(self) -> dict[str, Indices]:
        """The rows of each class that has any, in the order of the labels."""
        counts = np.bincount(self.labels, minlength=len(self.class_names))
        groups = np.split(np.argsort(self.labels, kind="stable"), np.cumsum(counts)[:-1])
        return {n: rows for n, rows in zip(self.class_names, groups, strict=False) if len(rows)}

    def rows(self, task: Task, name: str) -> Indices:
        """Return the rows that a task takes from one class."""
        rows = self.by_class.get(name, np.empty(0, dtype=np.int64))
        if task.domain is not None and self.domains is not None:
            is_tasks_domain = np.array(self.domain_names) == task.domain
            rows = rows[is_tasks_domain[self.domains[rows]]]
        if name in task.shots:
            rows = rows[np.isin(self.ids[rows], encode(task.shots[name]))]
        return rows

    def ids_of(self, rows: Indices | slice = slice(None)) -> list[str]:
        """Return the ids of these rows as text."""
        return [each.decode() for each in self.ids[rows].tolist()]

    def images_of(self, rows: Indices | slice = slice(None)) -> list[ImageSource]:
        """Return the images of these rows, not yet decoded."""
        assert self.images is not None, "these samples come from a feature store"
        return self.images[rows].tolist()

    def take(self, rows: NDArray[Any]) -> Self:
        """Return the table of these rows, given as positions or as a mask."""
        columns = {name: getattr(self, name) for name in COLUMNS}
        return replace(self, **{k: v[rows] for k, v in columns.items() if v is not None})

    def grouped(self) -> Indices:
        """Return the order that puts each class's rows together, so that one read gets them."""
        return np.lexsort([key for key in (self.domains, self.labels) if key is not None])

    def without(self, gone: Container[str]) -> tuple[Self, Indices]:
        """Return the samples of all other classes, numbered anew, and the rows that they had."""
        kept = np.array([name not in gone for name in self.class_names], dtype=bool)
        rows = np.flatnonzero(kept[self.labels])
        names = [name for name in self.class_names if name not in gone]
        labels = kept.cumsum()[self.labels[rows]] - 1
        return replace(self.take(rows), class_names=names, labels=labels), rows
