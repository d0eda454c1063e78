"""An unfinished extraction: its plan, and a closed file for each range of rows that is done.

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

from fecam_cli.store import hdf5
from fecam_cli.store.features import Features, FeaturesHeader
from fecam_cli.store.files import DamagedFileError, remove, replacing

FORMAT = "fecam-part"
VERSION = 1
REMAKE = "fecam extract"


@dataclass(frozen=True, kw_only=True)
class Plan:
    header: FeaturesHeader  # of the store to be
    shards: int

    @property
    def rows(self) -> int:
        """Rows are numbered through the training split and on through the test split."""
        return sum(self.header.source.sizes.values())

    def share(self, index: int, count: int) -> range:
        return range(
            math.ceil(self.rows * index / count), math.ceil(self.rows * (index + 1) / count)
        )


@dataclass(frozen=True)
class Part:
    rows: range
    path: Path


class Parts:
    def __init__(self, store: Path) -> None:
        self.folder = store / ".parts"
        self.plan_file = self.folder / "plan.h5"

    def plan(self) -> Plan | None:
        try:
            reader = hdf5.Reader(self.plan_file, FORMAT, VERSION, f"{REMAKE} --force")
        except FileNotFoundError:
            return None
        with reader.file:
            return reader.header(Plan)

    def begin(self, plan: Plan) -> None:
        with (
            replacing(self.plan_file) as temporary,
            hdf5.creating(temporary, FORMAT, VERSION, plan),
        ):
            pass

    def discard(self) -> None:
        remove(self.plan_file)  # first, so that a kill leaves no plan with half of its parts
        remove(self.folder)

    def add(
        self, plan: Plan, start: int, features: Features, prints: NDArray[Any], faults: list[str]
    ) -> None:
        path = self.folder / f"{plan.header.identity}-{start}-{start + len(features)}.h5"
        with replacing(path) as temporary, hdf5.creating(temporary, FORMAT, VERSION, {}) as file:
            hdf5.put(file, "features", features)
            hdf5.put(file, "least", features.min(axis=1))
            hdf5.put(file, "fingerprints", prints)
            hdf5.put(file, "faults", hdf5.encode(faults))

    def _done(self, plan: Plan) -> list[Part]:
        paths = self.folder.glob(f"{plan.header.identity}-*.h5")
        parts = [Part(range(*map(int, path.stem.split("-")[1:])), path) for path in paths]
        return sorted(parts, key=lambda part: part.rows.start)

    def missing(self, plan: Plan, wanted: range | None = None) -> list[range]:
        """The gaps among the `wanted` rows, or among all."""
        wanted = range(plan.rows) if wanted is None else wanted
        gaps, reached = [], wanted.start
        for part in self._done(plan):
            gaps.append(range(reached, min(part.rows.start, wanted.stop)))
            reached = max(reached, part.rows.stop)
        return [gap for gap in [*gaps, range(reached, wanted.stop)] if gap]

    def _missing_shards(self, plan: Plan) -> list[str]:
        count, gaps = plan.shards, self.missing(plan)
        shares = [plan.share(index, count) for index in range(count if count > 1 else 0)]
        return [
            f"{index}/{count}"
            for index, share in enumerate(shares)
            if any(max(gap.start, share.start) < min(gap.stop, share.stop) for gap in gaps)
        ]

    def next_command(self, plan: Plan) -> str:
        return "fecam extract" + "".join(f" --shard {s}" for s in self._missing_shards(plan)[:1])

    def describe_missing(self, plan: Plan) -> str:
        if shards := self._missing_shards(plan):
            rest = " and so on" if shards[1:] else ""
            return f"missing shards: {', '.join(shards)}. Run `{self.next_command(plan)}`{rest}"
        left = sum(map(len, self.missing(plan)))
        return f"{left:,} of {plan.rows:,} images are left. Run `fecam extract`"

    def read(self, plan: Plan, name: str, wanted: range) -> Iterator[NDArray[Any]]:
        """One array's `wanted` rows, in blocks. Parts made with other shard counts may overlap."""
        reached = wanted.start
        for part in self._done(plan):
            stop = min(part.rows.stop, wanted.stop)
            if stop <= reached:
                continue
            try:
                reader = hdf5.Reader(part.path, FORMAT, VERSION, REMAKE)
                with reader.file:
                    block = reader.array(name)
            except DamagedFileError:
                remove(part.path)  # the next run fills the gap
                raise
            yield block[reached - part.rows.start : stop - part.rows.start]
            reached = stop

    def column(self, plan: Plan, name: str) -> NDArray[Any]:
        return np.concatenate(list(self.read(plan, name, range(plan.rows))))
