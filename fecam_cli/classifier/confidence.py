"""From distances to a confidence, and to "none of these". docs/method.md has the reasons.

Both rest on one yardstick: the mean distance of a class's samples to the other classes. It is
measured on points drawn from the moments, so it needs no image and follows any change of classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.methods import method_named
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import inverse_tukey
from fecam_cli.classifier.triangles import unpack_symmetric

if TYPE_CHECKING:
    from fecam_cli.classifier.incremental import IncrementalClassifier

MOST_CLASSES, POINTS = 32, 128  # from which the yardstick is measured
MANY_SAMPLES = 100  # in a class, beyond which its answers get no sharper
SPREAD_POWER = 0.4
ROOM, MOST_ROOM = 20.0, 0.6  # a few images of a few classes understate how far others may lie


@dataclass(frozen=True)
class Calibration:
    sharpness: float  # a class's probability is proportional to exp(−sharpness·distance)
    limit: float  # the distance beyond which a sample is like none of the classes

    def stricter(self, strictness: float | None) -> "Calibration":
        """The same, with the limit divided by `--strictness`."""
        if strictness is None:
            return self
        return replace(self, limit=self.limit / strictness if strictness else np.inf)

    def probabilities(self, distances: Floats) -> Floats:
        """(samples, classes), each row summing to 1."""
        margins = distances.astype(np.float64) - distances.min(axis=1, keepdims=True)
        weights = np.exp(-self.sharpness * margins)
        return weights / weights.sum(axis=1, keepdims=True)

    def novelty(self, distances: Floats) -> Floats:
        """The least distance of each sample over the limit: above 1, it is unknown."""
        return distances.min(axis=1).astype(np.float64) / self.limit


def _deviations(moments: Moments, noise: Floats) -> Floats:
    """Standard normal rows, turned into rows with the scatter of a class's samples.

    The result depends on the scatter alone, and not on the signs of its stored directions.
    """
    if moments.scatter is not None:
        scatter = unpack_symmetric(moments.scatter)
        scatter[np.diag_indices(len(scatter))] += 1e-5 * scatter.trace() / len(scatter)
        return noise @ np.linalg.cholesky(scatter).T / moments.count**0.5
    rows = moments.scatter_rows
    drawn = noise @ rows.T / np.linalg.norm(rows, axis=1).clip(min=1e-300) @ rows
    rest = 0 if moments.residual is None else noise[:, ::-1] * moments.residual**0.5
    return (drawn + rest) / moments.count**0.5


def _narrowness(to_others: Floats, usual_spread: float | None) -> float:
    """A factor on the sharpness, where a sample's distances differ less than usual, or more."""
    others = to_others.shape[1]
    if usual_spread is None or others < 3:
        return 1.0
    spread = max(to_others.std(axis=1).mean() / to_others.mean(), usual_spread / 10)
    return float(usual_spread / spread) ** (SPREAD_POWER * (1 - 3 / (others + 1)))


def calibrate(
    classifier: "IncrementalClassifier", distances: Callable[[Floats], Floats]
) -> Calibration:
    """The calibration of a classifier, whose distances to its `names` that function gives."""
    names, trust = classifier.names, method_named(classifier.formula.method).trust
    chosen = np.argsort(names)[:: -(-len(names) // MOST_CLASSES)]
    rng, each, points, counts = np.random.default_rng(0), POINTS // len(chosen), [], []
    for column in chosen:
        moments = classifier.summary(names[column]).moments()
        deviations = _deviations(moments, rng.standard_normal((each, moments.feature_dim)))
        if trust.overfits or len(names) == 1:  # random signs give points that it has not fitted
            deviations *= rng.choice([-1, 1], deviations.shape)
        points.append(moments.center + deviations)
        counts.append(moments.count)
    found = distances(inverse_tukey(np.concatenate(points), classifier.space.power))
    if len(names) > 1:
        others = np.repeat(chosen, each)[:, None] != np.arange(len(names))
        found = found[others].reshape(len(found), -1)
    yardstick, size = float(found.mean()), min(sum(counts) / len(counts), MANY_SAMPLES)
    if sum(counts) < 2 or not yardstick > 0:  # one image says nothing of how images vary
        return Calibration(0.0, np.inf)
    sharpness = (
        trust.sharpness * size**trust.sharpness_growth * _narrowness(found, trust.usual_spread)
    )
    reach = trust.reach * size**trust.reach_growth + min(ROOM / (size * len(names) ** 2), MOST_ROOM)
    return Calibration(sharpness / yardstick, reach * yardstick)
