"""What every data set reader returns."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class Split:
    """The training or the test samples, in the data set's own order."""

    ids: list[str]  # a path from the data set's root with "/", or the row number in an array
    labels: NDArray[np.int64]  # positions in `class_names`
    images: Pixels | list[Path]  # (N, height, width, 3), or the files
    domains: NDArray[np.int64] | None = None  # positions in `domain_names`

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str  # a known data set's name, else the name of the folder or list
    class_names: list[str]  # in the order of the original labels
    train: Split
    test: Split
    domain_names: list[str] = field(default_factory=list)  # in the order in which they are learned
    held_out: bool = False  # the test split was drawn by seed, as the data has none of its own

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "test": self.test}
