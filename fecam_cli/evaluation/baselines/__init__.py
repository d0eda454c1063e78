"""Other classifiers on frozen features. Each is a module, and is named in `settings.BASELINES`.

A baseline is shown one task at a time and keeps what it may.
Labels are columns: classes are numbered in the order in which they arrive.
"""

from abc import ABC, abstractmethod
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.transforms import unit

Labels = NDArray[np.int64]

BLOCK_ROWS = 4096  # rows projected at once


class Baseline(ABC):
    """A linear head on some transform of the features, which learns one task at a time."""

    bound = False  # it keeps what the protocol forbids
    fewest_classes = 1  # that each task must bring

    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        self.seed = seed
        self.weights: Floats = np.zeros((feature_dim, classes))
        self.biases = np.zeros(classes)

    def transform(self, x: Floats) -> Floats:
        """Return the features as the head takes them."""
        return unit(x)

    @abstractmethod
    def learn(self, x: Floats, y: Labels) -> None:
        """Learn one task from its features and their labels."""

    def distances(self, x: Floats, classes: int) -> Floats:
        """Return the negated scores of the first `classes` classes, so that the least wins."""
        blocks = np.array_split(x, len(x) // BLOCK_ROWS + 1)
        scores = [self.transform(block) @ self.weights[:, :classes] for block in blocks]
        return -(np.concatenate(scores) + self.biases[:classes])

    def stored_bytes(self) -> int | None:
        """Return the size of all that is kept between tasks."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class WithMeans(Baseline):
    """A baseline that keeps each class's mean."""

    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(feature_dim, classes, seed)
        self.counts = np.zeros(classes)
        self.means = np.zeros((classes, feature_dim))

    def update_means(self, x: Floats, y: Labels) -> None:
        """Merge these samples into the counts and the means of their classes."""
        for label in np.unique(y):
            rows = x[y == label].astype(np.float64)
            self.counts[label] += len(rows)
            self.means[label] += (rows - self.means[label]).sum(axis=0) / self.counts[label]


def baseline_named(name: str) -> type[Baseline]:
    """Return the class of the baseline that `--methods` calls `name`."""
    return import_module(f"{__name__}.{name}").BASELINE
