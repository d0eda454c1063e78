"""The feature store: `train.h5`, `test.h5` and any `val.h5`, which are replaced together."""

import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fecam_cli import interrupts
from fecam_cli.data.samples import Indices, Samples, encode
from fecam_cli.limits import check_class_count, check_feature_dim
from fecam_cli.records import Source, digest
from fecam_cli.store import hdf5
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.transaction import NEXT, Transaction

FORMAT = "fecam-features"
VERSION = 3
REQUIRED_SPLITS = ("train", "test")
PARTS = ".parts"  # the folder of an unfinished extraction
BLOCK_ROWS = 8192
# The dataset that holds each column of `Samples`.
DATASETS = {name: name for name in ("ids", "labels", "domains", "fingerprints", "row_digests")}
DATASETS["file_signatures"] = "stamps"

Features = NDArray[np.float32]
Splits = Mapping[str, tuple[Samples, Iterable[Features]]]  # features come in blocks of rows


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """An image that could not be read."""

    id: str
    label: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class FeaturesHeader:
    """How a store was made. Each of its files has the same header."""

    identity: str
    given: dict[str, Any] = field(default_factory=dict)  # the settings that the user chose
    settings: dict[str, Any] = field(default_factory=dict)  # all of them, resolved
    source: Source
    class_names: list[str] = field(default_factory=list)
    domain_names: list[str] = field(default_factory=list)
    val_samples: str | None = None  # digest of the validation split, which is not in `identity`
    val_size: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    test_copies: int = 0  # held-out images that are left out, as training images are their copies
    test_trained: int = 0  # test images that are left out, as the backbone was trained on them
    versions: dict[str, str] = field(default_factory=dict)

    def without(self, gone: Container[str]) -> Self:
        """Return the header that the store has without these classes."""
        names = [name for name in self.class_names if name not in gone]
        if names == self.class_names:
            return self
        return replace(
            self,
            identity=digest(self.source.identity, names),
            source=self.source.hiding(gone),
            class_names=names,
            skipped=[each for each in self.skipped if each.label not in gone],
        )

    def describe(self) -> str:
        train, test = self.source.sizes.values()
        val = f", {self.val_size:,} validation" if self.val_size else ""
        return f"{train:,} training{val} and {test:,} test samples of width {self.source.width}"


def write_store(
    change: Transaction, folder: Path, header: FeaturesHeader, splits: Splits
) -> FeaturesHeader:
    """Replace the store and any unfinished extraction. Returns the header, with its sizes."""
    sizes = {split: len(samples) for split, (samples, _) in splits.items()}
    val_size = sizes.pop("val", 0)
    header = replace(header, source=replace(header.source, sizes=sizes), val_size=val_size)
    change.remove(folder / PARTS)
    if "val" not in splits:
        change.remove(folder / "val.h5")
    for split, (samples, blocks) in splits.items():
        with hdf5.creating(change.stage(folder / f"{split}.h5"), FORMAT, VERSION, header) as file:
            hdf5.put(file, "class_names", encode(header.class_names))
            for name, dataset in DATASETS.items():
                column = getattr(samples, name)
                if column is not None:
                    hdf5.put(file, dataset, column)
            shape = len(samples), header.source.width
            features, filled = hdf5.allocate(file, "features", shape, np.float32), 0
            for block in blocks:
                interrupts.check()
                features[filled : filled + len(block)] = block
                filled += len(block)
            assert filled == shape[0], "every row must be written"
    return header


def in_blocks(rows: Indices) -> Iterator[Indices]:
    """Yield the rows in blocks that are small enough to read at once."""
    return (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))


class SplitFile(hdf5.Reader):
    """The open file of one split."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, FORMAT, VERSION)
        self.header = self.read_header(FeaturesHeader)
        check_feature_dim(self.header.source.width, path)
        check_class_count(len(self.header.class_names), path)
        with self.checked():
            self._features = self.file["features"]
            if self._features.shape != (len(self.file["labels"]), self.header.source.width):
                raise ValueError("its features have the wrong shape")

    @cached_property
    def samples(self) -> Samples:
        columns: dict[str, Any] = {name: self.optional(stored) for name, stored in DATASETS.items()}
        header = self.header
        return Samples(class_names=header.class_names, domain_names=header.domain_names, **columns)

    def features(self, rows: Indices | None = None) -> Features:
        """Read the features of all rows, or of just these, which is quickest in rising order."""
        rows = np.arange(len(self._features)) if rows is None else rows
        result = np.empty((len(rows), self.header.source.width), dtype=np.float32)
        # HDF5 reads whole chunks, so rows that may share one are read together, a block at a time.
        steps, chunk_rows = np.diff(rows), hdf5.CHUNK_BYTES // (result.itemsize * result.shape[1])
        is_apart = (steps < 0) | (steps > chunk_rows) | (np.diff(rows // BLOCK_ROWS) != 0)
        starts = np.flatnonzero(is_apart) + 1
        with self.checked():
            for some, target in zip(np.split(rows, starts), np.split(result, starts), strict=True):
                if len(some):
                    span = self._features[some[0] : some[-1] + 1]
                    span.take(some - some[0], axis=0, out=target, mode="clip")
        return result


def _places(folder: Path) -> list[Path]:
    """Return where a store's files may lie, even if a killed writer has not moved them in."""
    real = folder.resolve()
    return [folder / NEXT, real.parent / NEXT / real.name, folder]


def _open_split(folder: Path, split: str) -> SplitFile:
    for place in _places(folder):
        with suppress(FileNotFoundError):
            return SplitFile(place / f"{split}.h5")
    raise DamagedFileError(folder, f"it lacks {split}.h5")


class FeatureStore:
    """The splits of one store. Open files stay readable even if a writer replaces them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for pause in (0.1, 0.5, 0):  # a writer may replace the store between the two openings
            self.train, self.test = (_open_split(folder, split) for split in REQUIRED_SPLITS)
            self.header = self.train.header
            if self.header == self.test.header:
                return
            time.sleep(pause)
        raise DamagedFileError(folder, "its train.h5 and test.h5 do not belong together")

    @cached_property
    def val(self) -> SplitFile | None:
        """The validation split. A store is whole without it, as only `tune` reads it."""
        present = any((place / "val.h5").exists() for place in _places(self.folder))
        if not (self.header.val_size and present):
            return None
        val = _open_split(self.folder, "val")
        if val.header != self.header:
            raise DamagedFileError(self.folder, "its train.h5 and val.h5 do not belong together")
        return val

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for split in filter(None, (self.train, self.test, vars(self).get("val"))):
            split.file.close()


def store_exists(folder: Path) -> bool:
    """Return whether the folder has any file of a store, even a damaged one."""
    return any(
        (place / f"{split}.h5").exists() for place in _places(folder) for split in REQUIRED_SPLITS
    )


def salvage_header(folder: Path) -> FeaturesHeader | None:
    """Return the header of a damaged store, from whichever split still has one."""
    for split in REQUIRED_SPLITS:
        with suppress(DamagedFileError), _open_split(folder, split) as file:
            return file.header
    return None
