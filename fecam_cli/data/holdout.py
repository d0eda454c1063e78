"""The test split of data that has none of its own."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Holdout:
    """A seeded, stratified draw of test samples."""

    fraction: float
    seed: int

    def draw(self, ids: Sequence[str], groups: Iterable[Hashable]) -> NDArray[np.bool_]:
        """Mark the test samples. A group of two or more has samples on both sides.

        Samples are ranked by a hash of the seed and their id, so that a group's split depends
        neither on the other groups, nor on the order of the samples, nor on NumPy's version.
        """
        members = defaultdict(list)
        for row, group in enumerate(groups):
            members[group].append(row)
        is_test = np.zeros(len(ids), bool)
        for rows in members.values():
            rows.sort(key=lambda row: hashlib.sha256(f"{self.seed}/{ids[row]}".encode()).digest())
            count = min(max(round(self.fraction * len(rows)), 1), len(rows) - 1)
            is_test[rows[:count]] = True
        return is_test
