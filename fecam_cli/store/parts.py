"""An unfinished extraction: its job, and a closed file for each range of rows that is done.

HDF5 files do not survive a kill while open, so work is saved in whole, renamed parts. Any
process may add parts, and the store is put together once they cover every row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.samples import encode
from fecam_cli.store import hdf5
from fecam_cli.store.features import PARTS, Features, FeaturesHeader
from fecam_cli.store.files import DamagedFileError, explained_writing, remove, replacing

FORMAT = "fecam-part"
VERSION = 3


@dataclass(frozen=True, kw_only=True)
class ExtractionJob:
    """What an unfinished extraction is to make."""

    header: FeaturesHeader  # of the store to be
    shards: int

    @property
    def rows(self) -> int:
        """Rows are numbered through the training, the test and the validation split."""
        return sum(self.header.source.sizes.values()) + self.header.val_size

    def is_same_as(self, other: "ExtractionJob") -> bool:
        """Return whether the parts of this job can serve as parts of `other`."""
        same_validation = self.header.val_samples in (None, other.header.val_samples)
        return self.header.identity == other.header.identity and same_validation

    def shard(self, index: int, count: int) -> range:
        """Return the rows of one of `count` equal shards."""
        return range(
            math.ceil(self.rows * index / count), math.ceil(self.rows * (index + 1) / count)
        )


class JobEndedError(Exception):
    """Another process has finished, replaced or given up the extraction."""


@dataclass(frozen=True)
class Part:
    """A file with the features of some consecutive rows."""

    rows: range
    path: Path


class Parts:
    """The folder of a feature store's unfinished extraction."""

    def __init__(self, store: Path) -> None:
        self.folder = store / PARTS
        self.job_file = self.folder / "plan.h5"

    def job(self) -> ExtractionJob | None:
        """Return the job that is under way, if there is one."""
        try:
            reader = hdf5.Reader(self.job_file, FORMAT, VERSION)
        except FileNotFoundError:
            return None
        with reader:
            return reader.read_header(ExtractionJob)

    def begin(self, job: ExtractionJob) -> None:
        with (
            replacing(self.job_file) as temporary,
            hdf5.creating(temporary, FORMAT, VERSION, job),
        ):
            pass

    def discard(self) -> None:
        with explained_writing(self.folder):
            remove(self.job_file)  # first, so that a kill leaves no job with half of its parts
            remove(self.folder)

    def add(
        self,
        job: ExtractionJob,
        start: int,
        features: Features,
        fingerprints: NDArray[Any],
        faults: list[str],
    ) -> None:
        """Save the rows from `start` on. Raises `JobEndedError` if the job is no longer wanted."""
        path = self.folder / f"{job.header.identity}-{start}-{start + len(features)}.h5"
        with replacing(path) as temporary, hdf5.creating(temporary, FORMAT, VERSION, {}) as file:
            hdf5.put(file, "features", features)
            hdf5.put(file, "least", features.min(axis=1))
            hdf5.put(file, "fingerprints", fingerprints)
            hdf5.put(file, "faults", encode(faults))
        # Checked afterwards, so that `forget` either finds this part or has ended the job by now.
        wanted = self.job()
        if wanted is None or wanted.header.identity != job.header.identity:
            remove(path)
            raise JobEndedError

    def _done(self, job: ExtractionJob) -> list[Part]:
        paths = self.folder.glob(f"{job.header.identity}-*.h5")
        parts = [Part(range(*map(int, path.stem.split("-")[1:])), path) for path in paths]
        return sorted(parts, key=lambda part: part.rows.start)

    def missing(self, job: ExtractionJob, wanted: range | None = None) -> list[range]:
        """Return the ranges that no part covers, among the `wanted` rows or among all."""
        wanted = range(job.rows) if wanted is None else wanted
        gaps, reached = [], wanted.start
        for part in self._done(job):
            gaps.append(range(reached, min(part.rows.start, wanted.stop)))
            reached = max(reached, part.rows.stop)
        return [gap for gap in [*gaps, range(reached, wanted.stop)] if gap]

    def missing_shards(self, job: ExtractionJob) -> list[str]:
        """Return the shards that have rows left, as `--shard` takes them."""
        count, gaps = job.shards, self.missing(job)
        shards = [job.shard(index, count) for index in range(count if count > 1 else 0)]
        return [
            f"{index}/{count}"
            for index, shard in enumerate(shards)
            if any(max(gap.start, shard.start) < min(gap.stop, shard.stop) for gap in gaps)
        ]

    def describe_missing(self, job: ExtractionJob) -> str:
        if shards := self.missing_shards(job):
            return f"missing shards: {', '.join(shards)}"
        return f"{sum(map(len, self.missing(job))):,} of {job.rows:,} images are left"

    def read(self, job: ExtractionJob, name: str, wanted: range) -> Iterator[NDArray[Any]]:
        """Yield the `wanted` rows of one array in blocks, each row once though parts overlap."""
        reached = wanted.start
        for part in self._done(job):
            stop = min(part.rows.stop, wanted.stop)
            if stop <= reached:
                continue
            try:
                reader = hdf5.Reader(part.path, FORMAT, VERSION)
                with reader:
                    block = reader.array(name)
            except DamagedFileError:
                remove(part.path)  # the next run fills the gap
                raise
            yield block[reached - part.rows.start : stop - part.rows.start]
            reached = stop

    def column(self, job: ExtractionJob, name: str) -> NDArray[Any]:
        """Return all rows of one array."""
        return np.concatenate(list(self.read(job, name, range(job.rows))))
