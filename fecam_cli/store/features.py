"""The feature store: `train.h5` and `test.h5`, which are replaced together or not at all."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from fecam_cli import interrupts
from fecam_cli.limits import check_class_count, check_width
from fecam_cli.records import Source
from fecam_cli.store import hdf5
from fecam_cli.store.files import DamagedFileError, explained_writing, replacing

FORMAT = "fecam-features"
VERSION = 1
SPLITS = ("train", "test")
REMAKE = "fecam extract --force"
NEXT = ".next"  # holds a whole new store until its files have been moved into place
BLOCK_ROWS = 8192

Features = NDArray[np.float32]
Indices = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Skipped:
    id: str
    label: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class FeaturesHeader:
    identity: str
    given: dict[str, Any]  # the settings that the user chose
    settings: dict[str, Any]  # all of them, resolved
    source: Source
    class_names: list[str]
    domain_names: list[str]
    skipped: list[Skipped] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Samples:
    """What is known of each row besides its features."""

    ids: NDArray[np.bytes_]
    labels: Indices
    domains: Indices | None = None
    stamps: NDArray[np.uint64] | None = None  # change when an image file does
    fingerprints: NDArray[np.uint64] | None = None  # of the network's input

    def take(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})

    def grouped(self) -> Indices:
        """The order that puts each class's rows together, so that one read fetches them."""
        return np.lexsort([key for key in (self.domains, self.labels) if key is not None])


def settle(folder: Path) -> None:
    """Finish moving a new store into place. Only the holder of the folder's lock may."""
    with explained_writing(folder):
        for path in (folder / NEXT).glob("*.h5"):
            path.replace(folder / path.name)
        with suppress(FileNotFoundError):
            (folder / NEXT).rmdir()


def write_store(
    folder: Path, header: FeaturesHeader, splits: Mapping[str, tuple[Samples, Iterable[Features]]]
) -> None:
    """Each split's features come as a stream of blocks of rows."""
    settle(folder)
    with replacing(folder / NEXT) as staging:
        staging.mkdir()
        for split, (samples, blocks) in splits.items():
            with hdf5.creating(staging / f"{split}.h5", FORMAT, VERSION, header) as file:
                hdf5.put(file, "class_names", hdf5.encode(header.class_names))
                for name, column in vars(samples).items():
                    if column is not None:
                        hdf5.put(file, name, column)
                shape = len(samples.labels), header.source.width
                features, filled = hdf5.allocate(file, "features", shape, np.float32), 0
                for block in blocks:
                    interrupts.check()
                    features[filled : filled + len(block)] = block
                    filled += len(block)
                assert filled == shape[0], "every row must be written"
    settle(folder)


class _Ids(Sequence[str]):
    """Read only when asked for, and decoded one at a time."""

    def __init__(self, split: "SplitFile") -> None:
        self._split = split

    @cached_property
    def _encoded(self) -> NDArray[np.bytes_]:
        return self._split.array("ids")

    def __len__(self) -> int:
        return len(self._split.labels)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> Sequence[str]: ...
    def __getitem__(self, row: int | slice) -> str | Sequence[str]:
        return np.strings.decode(self._encoded[row], "utf-8").tolist()


class SplitFile(hdf5.Reader):
    def __init__(self, path: Path) -> None:
        super().__init__(path, FORMAT, VERSION, REMAKE)
        self.about = self.header(FeaturesHeader)
        check_width(self.about.source.width, path)
        check_class_count(len(self.about.class_names), path)
        with self.checked():
            self._features = self.file["features"]
            if self._features.shape != (len(self.file["labels"]), self.about.source.width):
                raise self.damaged("its features have the wrong shape")
        self.ids = _Ids(self)

    def column(self, name: str) -> NDArray[Any] | None:
        with self.checked():
            return self.array(name) if name in self.file else None

    @cached_property
    def labels(self) -> Indices:
        return self.array("labels")

    def samples(self) -> Samples:
        columns: dict[str, Any] = {each.name: self.column(each.name) for each in fields(Samples)}
        return Samples(**columns)

    def features(self, rows: Indices | None = None) -> Features:
        """All rows, or those given in rising order. No other rows are read."""
        rows = np.arange(len(self._features)) if rows is None else rows
        result = np.empty((len(rows), self.about.source.width), dtype=np.float32)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()  # of consecutive runs
        with self.checked():
            for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
                wanted = np.s_[rows[start] : rows[stop - 1] + 1]
                self._features.read_direct(result, wanted, np.s_[start:stop])
        return result

    def blocks(self, rows: Indices) -> Iterator[Features]:
        return (self.features(rows[i : i + BLOCK_ROWS]) for i in range(0, len(rows), BLOCK_ROWS))


def _open_split(folder: Path, split: str) -> SplitFile:
    with suppress(FileNotFoundError):
        return SplitFile(folder / NEXT / f"{split}.h5")
    return SplitFile(folder / f"{split}.h5")


def store_exists(folder: Path) -> bool:
    return any((place / f"{s}.h5").exists() for place in (folder / NEXT, folder) for s in SPLITS)


class FeatureStore:
    """Both splits of one store. Open files stay readable even if a writer replaces them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for pause in (0.1, 0.5, 0):  # a writer may replace the store between the two openings
            try:
                self.train, self.test = (_open_split(folder, split) for split in SPLITS)
            except FileNotFoundError:
                raise DamagedFileError(folder, "it lacks train.h5 or test.h5", REMAKE) from None
            if self.train.about == self.test.about:
                self.header = self.train.about
                return
            time.sleep(pause)
        raise DamagedFileError(folder, "its train.h5 and test.h5 do not belong together", REMAKE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.train.close()
        self.test.close()


def read_store_header(folder: Path) -> FeaturesHeader | None:
    if not store_exists(folder):
        return None
    with FeatureStore(folder) as store:
        return store.header


def salvage_header(folder: Path) -> FeaturesHeader | None:
    """The header of a damaged store, from whichever split still has one."""
    for split in SPLITS:
        with (
            suppress(FileNotFoundError, DamagedFileError),
            closing(_open_split(folder, split)) as file,
        ):
            return file.about
    return None
