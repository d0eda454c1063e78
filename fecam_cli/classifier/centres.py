"""The classes as plain points on the unit sphere, which is where novelty is measured.

A method's own distances are made to tell its classes apart. The Euclidean distance to the class
means tells better whether a sample belongs to any of them, and it means the same for every method.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import tukey, unit

NO_VARIANCE = 1e-10  # points have unit length, so less than this is rounding
UNKNOWN_VARIANCE = 0.25  # as a share of the separation, where no class has two different samples


def on_sphere(features: Floats, space: Space) -> Floats:
    """Return rows of features as unit vectors, after the transform that moments are taken under."""
    x: Floats = features.astype(np.float64)
    return unit(tukey(unit(x) if space.unit else x, space.power))


def centre_of(moments: Moments) -> Floats:
    """Return a row of `Centres.table`: a class's count, its scatter's trace, and its mean.

    The last two are on the sphere, to first order: divided by the samples' mean squared length.
    """
    trace = moments.variances().sum() * moments.degrees_of_freedom
    energy = moments.center @ moments.center + trace / moments.count or 1.0
    return np.concatenate([[moments.count, trace / energy], moments.center / energy**0.5])


@dataclass(frozen=True)
class Centres:
    """The size, the spread and the mean of each class."""

    table: Floats  # (classes, 2 + D), with rows from `centre_of`

    @property
    def counts(self) -> Floats:
        return self.table[:, 0]

    @property
    def means(self) -> Floats:
        return self.table[:, 2:]

    @cached_property
    def _mean_distance_between_means(self) -> float:
        return 2 * float(self.means.var(axis=0, ddof=1).sum()) if len(self.table) > 1 else 0.0

    @cached_property
    def variance(self) -> float:
        """The mean squared distance of a sample from the true mean of its class."""
        variance = float(self.table[:, 1].sum() / max((self.counts - 1).sum(), 1))
        if variance > NO_VARIANCE:
            return variance
        return UNKNOWN_VARIANCE * self._mean_distance_between_means

    @cached_property
    def separation(self) -> float:
        """The mean squared distance between the true means of two classes."""
        noise = 2 * self.variance * float(np.mean(1 / self.counts))
        return max(self._mean_distance_between_means - noise, 0.0)

    def without(self, points: Floats, columns: np.ndarray) -> Self:
        """Return the centres once these points have left the classes in these columns.

        The spread stays as it is.
        """
        table = self.table.copy()
        for column in np.unique(columns):
            own, count = points[columns == column], self.counts[column]
            left = count - len(own)
            table[column, 2:] = (count * self.means[column] - own.sum(axis=0)) / left
            table[column, :2] = left, table[column, 1] * (left - 1) / (count - 1)
        return type(self)(table)
