"""FeCAM with a researcher's own covariance or distance, computed class by class."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.covariance import correlation, shrink
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.transforms import embed, prototype
from fecam_cli.errors import FecamError


def fecams_covariance(covariance: Floats, formula: Formula) -> Floats:
    """Return a covariance after the formula's shrinkage and normalization."""
    if not covariance.any():  # the samples are all alike
        return np.eye(len(covariance))
    shrunk = shrink(covariance, formula.gamma1, formula.gamma2)
    if formula.normalize == "determinant":
        return shrunk / np.exp(np.linalg.slogdet(shrunk).logabsdet / len(shrunk))
    return correlation(shrunk) if formula.normalize == "correlation" else shrunk


@dataclass(frozen=True)
class Variant:
    classifier: IncrementalClassifier
    estimate_covariance: Callable[[Floats, int], Floats]
    measure_distance: Callable[[Floats, Floats], Floats]
    precisions: dict[str, Floats]  # those that are known already. It adds the others

    def __post_init__(self) -> None:
        method = self.classifier.formula.method
        if method != "fecam":
            raise FecamError(
                f"{method} has no covariance of each class for a variant to change",
                "leave the method at fecam",
            )

    def precision(self, name: str) -> Floats:
        """Return the inverse of a class's covariance, or its pseudo-inverse if that is singular."""
        if name not in self.precisions:
            moments = self.classifier.summary(name).moments()
            covariance = self.estimate_covariance(moments.covariance(), moments.count)
            self.precisions[name] = np.linalg.pinv(covariance, hermitian=True).astype(np.float32)
        return self.precisions[name]

    def distances(self, features: Floats) -> Floats:
        """Return the distance from each row of features to each of the classifier's `names`."""
        formula, columns = self.classifier.formula, []
        points = embed(features, formula)
        for name in self.classifier.names:
            centre = prototype(self.classifier.summary(name).moments().mean, formula)
            offsets = (points - centre).astype(np.float32)
            columns.append(self.measure_distance(offsets, self.precision(name).copy()))
        return np.stack(columns, axis=1)
