"""`photos.h5`: where each taught photo lies, and its features.

It is a cache. The classifier says which class has which fingerprint, and answers without it.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.incremental import NO_IMAGES, Fingerprints
from fecam_cli.data.folders import class_name
from fecam_cli.records import Network, name_digest
from fecam_cli.store import hdf5
from fecam_cli.store.features import Features

FORMAT = "fecam-photos"
VERSION = 3
_COLUMNS = ("fingerprints", "paths", "features")


@dataclass(frozen=True, kw_only=True)
class IndexHeader:
    network: Network  # that gave the features and the fingerprints
    seconds: float | None = None  # that it took for each photo, where `improve` has timed it


@dataclass(frozen=True, kw_only=True, eq=False)
class PhotoIndex:
    """A table with a row for each photo. It never changes."""

    fingerprints: Fingerprints = field(default_factory=NO_IMAGES.copy)
    # The file that has the photo, as bytes; empty for one that came from memory.
    paths: NDArray[np.bytes_] = field(default_factory=lambda: np.empty(0, "S1"))
    features: Features = field(default_factory=lambda: np.empty((0, 0), np.float32))

    @classmethod
    def of(
        cls, fingerprints: Fingerprints, files: Sequence[Path | None], features: Features
    ) -> Self:
        """Return the index of these photos."""
        return cls(
            fingerprints=fingerprints,
            paths=np.array([os.fsencode(file or "") for file in files], np.bytes_),
            features=features,
        )

    def __len__(self) -> int:
        return len(self.fingerprints)

    def file(self, row: int) -> Path | None:
        """Return the file in which a photo was last seen, if it came from one."""
        return Path(os.fsdecode(self.paths[row])) if self.paths[row] else None

    @cached_property
    def _order(self) -> NDArray[np.intp]:
        return np.argsort(self.fingerprints, kind="stable")

    def rows(self, fingerprints: Fingerprints) -> NDArray[np.intp]:
        """Return the row of each of these photos that the index has, by rising fingerprint."""
        if not len(self):
            return np.empty(0, np.intp)
        wanted = np.unique(fingerprints)
        places = np.searchsorted(self.fingerprints, wanted, sorter=self._order)
        rows = self._order[places.clip(max=len(self) - 1)]
        return rows[self.fingerprints[rows] == wanted]

    def has_all(self, fingerprints: Fingerprints) -> bool:
        """Return whether there is any of these photos, and the index has a row for each."""
        return 0 < len(fingerprints) == len(self.rows(fingerprints))

    def take(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in _COLUMNS})

    def joined(self, newer: "PhotoIndex") -> "PhotoIndex":
        """Return the photos of both. A photo that both have is as `newer` has it."""
        if not (len(self) and len(newer)):
            return self if len(self) else newer
        both = PhotoIndex(
            **{k: np.concatenate([getattr(newer, k), getattr(self, k)]) for k in _COLUMNS}
        )
        return both.take(both.rows(both.fingerprints))

    def hiding(self, forgotten: Collection[str]) -> Self:
        """Return a copy whose folders name no forgotten class. `forgotten` has their `name_digest`.

        A photo of another class may lie below the folder of one, whose name becomes a digest.
        """

        @cache
        def hidden(folder: Path) -> Path:
            if folder == folder.parent:
                return folder
            names = ("/".join(folder.parts[start:]) for start in range(1, len(folder.parts)))
            is_forgotten = any(name_digest(class_name(name)) in forgotten for name in names)
            name = name_digest(folder.name) if is_forgotten else folder.name
            return hidden(folder.parent) / name

        if not forgotten:
            return self
        files = [self.file(row) for row in range(len(self))]
        files = [file and hidden(file.parent) / file.name for file in files]
        return self.of(self.fingerprints, files, self.features)

    def last_seen(self) -> dict[int, Path | None]:
        """Return the file of each fingerprint, with the true names of any hidden folders."""

        @cache
        def revealed(folder: Path) -> Path:
            if os.path.lexists(folder) or folder == folder.parent:
                return folder
            parent = revealed(folder.parent)
            matches = (each for each in parent.glob("*") if name_digest(each.name) == folder.name)
            return next(matches, parent / folder.name)

        files = (self.file(row) for row in range(len(self)))
        found = (file and revealed(file.parent) / file.name for file in files)
        return dict(zip(self.fingerprints.tolist(), found, strict=True))


def write_index(path: Path, header: IndexHeader, index: PhotoIndex) -> None:
    """Write an index into a new file."""
    header = replace(header, network=replace(header.network, trained_on=None))  # it names classes
    with hdf5.creating(path, FORMAT, VERSION, header) as file:
        for name in _COLUMNS:
            hdf5.put(file, name, getattr(index, name))


def read_index(path: Path) -> tuple[IndexHeader, PhotoIndex]:
    with hdf5.Reader(path, FORMAT, VERSION) as reader:
        header = reader.read_header(IndexHeader)
        return header, PhotoIndex(**{name: reader.array(name) for name in _COLUMNS})
