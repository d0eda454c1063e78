"""From a sample to a confidence, a novelty and "none of these". docs/method.md has the reasons.

The arithmetic of a `Judge` works on NumPy's arrays and on torch's, so that an export does the same.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fecam_cli.classifier.backend import Array, Floats, namespace
from fecam_cli.classifier.centres import NO_VARIANCE, Centres

# A sample is foreign beyond this many variances from the nearest mean, or beyond one variance and
# this share of the separation, whichever is more.
FOREIGN_VARIANCES, FOREIGN_SEPARATION = 1.9, 0.5
LEAST_DISTANCE = 0.01  # in variances: taking the noise of a mean off a distance could leave none
LEAST_SPAN = 1e-3  # between a usual ratio and its limit
STEEPNESS = 1.27  # gives a usual sample a novelty of one half
CEILING_POWER = 16  # a confidence is at most 1/(1 + novelty^16), which is one half at the limit


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The numbers that are fitted to a classifier. They are the fields of its stored record.

    A sample's "ratio" is its distance to the nearest mean, over its mean distance to the others.
    """

    sharpness: float  # of the softmax over distances, as shares of the sample's mean distance
    usual_distance: float  # the usual value of that mean; 0 if it has not been measured
    usual_ratio: float
    ratio_limit: float
    foreign_limit: float  # as a multiple of `foreign_distance`
    counter_limit: float  # on the distance to the nearest mean over that to a counter-example
    # The log odds that a sample is of a known class: at the usual scores, and their fall from there
    # to a limit.
    known_odds: float
    odds_fall: float


class Scores(NamedTuple):
    """How unlike the classes some samples are, in the three ways that have a limit."""

    nearest: Array  # the squared distance to the nearest mean
    ratio: Array  # that over the mean distance to the other means; 0 if there are none
    counter_ratio: Array  # and over the distance to the nearest counter-example; 0 if there is none


class Verdicts(NamedTuple):
    confidences: Array  # (samples, classes): the chance that the sample is of each class
    novelty: Array  # above 1, it is like none of the classes
    unknown: Array  # it is so, or its best confidence is below the least that is asked for


def foreign_distance(centres: Centres) -> float:
    """Return the distance from the nearest mean beyond which a sample is of another kind."""
    variance = centres.variance
    return max(FOREIGN_VARIANCES * variance, variance + FOREIGN_SEPARATION * centres.separation)


def softmax(distances: Array, sharpness: float, scale: Array | None = None) -> Array:
    """Return the chance of each class, for samples that are of one of the classes.

    Distances count as shares of the `scale`, which by default is each sample's own mean distance.
    """
    xp = namespace(distances)
    scale = distances.mean(1)[:, None] if scale is None else scale
    margins = distances - xp.amin(distances, 1)[:, None]
    weights = xp.exp(-sharpness * margins / (scale + 1e-30))
    return weights / weights.sum(1)[:, None]


def sigmoid(x: Array) -> Array:
    return 1 / (1 + namespace(x).exp(-x.clip(min=-60)))


@dataclass(frozen=True, kw_only=True)
class Landmarks:
    """The class means and then any counter-examples, ready for taking distances to them."""

    origin: Array  # (D,) among the data, so that a distance keeps its digits in float32
    points: Array  # (D, landmarks), from that origin
    offsets: Array  # (landmarks,) each one's squared length, less the noise that it carries
    classes: int
    variance: float
    foreign: float  # the `foreign_distance`

    @classmethod
    def of(cls, centres: Centres, counter_examples: Floats) -> Self:
        """Return the landmarks of these classes, and of these unit vectors."""
        origin = centres.means.mean(axis=0)
        points = np.concatenate([centres.means, counter_examples]) - origin
        counts = np.concatenate([centres.counts, np.ones(len(counter_examples))])
        return cls(
            origin=origin,
            points=points.T,
            offsets=np.vecdot(points, points) - centres.variance / counts,
            classes=len(centres.counts),
            variance=centres.variance,
            foreign=foreign_distance(centres),
        )

    def distances(self, points: Array) -> Array:
        """Return the squared distance from each unit vector to where each landmark truly lies."""
        shifted = points - self.origin
        distances = (shifted**2).sum(1)[:, None] - 2 * shifted @ self.points + self.offsets
        return distances.clip(min=max(LEAST_DISTANCE * self.variance, NO_VARIANCE))


def scores(distances: Array, classes: int) -> Scores:
    """Return the scores of samples from their distances to so many classes and to other points."""
    xp = namespace(distances)
    nearest = xp.amin(distances[:, :classes], 1)
    ratio = counter_ratio = 0 * nearest
    if classes > 1:
        ratio = nearest * (classes - 1) / (distances[:, :classes].sum(1) - nearest)
    if distances.shape[1] > classes:
        counter_ratio = nearest / xp.amin(distances[:, classes:], 1)
    return Scores(nearest, ratio, counter_ratio)


def excess(found: Scores, landmarks: Landmarks, calibration: Calibration) -> Array:
    """Return the worst of each sample's scores, on a scale where 0 is usual and 1 is its limit."""
    xp, variance = namespace(found.nearest), landmarks.variance
    worst = 2 * found.counter_ratio / calibration.counter_limit - 1
    if variance > NO_VARIANCE:  # one image says nothing of how images vary
        span = calibration.foreign_limit * landmarks.foreign - variance
        worst = xp.maximum(worst, (found.nearest - variance) / span)
    if landmarks.classes > 1:
        span = max(calibration.ratio_limit - calibration.usual_ratio, LEAST_SPAN)
        worst = xp.maximum(worst, 1 + (found.ratio - calibration.ratio_limit) / span)
    return worst


@dataclass(frozen=True, kw_only=True)
class Judge:
    """Says how far one classifier's answers can be trusted."""

    landmarks: Landmarks
    calibration: Calibration
    strictness: float = 1.0  # the factor on the novelty
    min_confidence: float = 0.0

    def _excess(self, points: Array) -> Array:
        found = scores(self.landmarks.distances(points), self.landmarks.classes)
        return excess(found, self.landmarks, self.calibration)

    def _as_novelty(self, excess: Array) -> Array:
        """Return log₂(1 + 2^x) for x = `STEEPNESS`·(excess − 1): above 0, and 1 at the limit."""
        xp, x = namespace(excess), STEEPNESS * (excess - 1)
        return self.strictness * (x.clip(min=0) + xp.log2(1 + 2 ** -abs(x)))

    def novelty(self, points: Array) -> Array:
        """Return how unlike all the classes each unit vector is. The limit is 1."""
        return self._as_novelty(self._excess(points))

    def is_like_a_counter_example(self, points: Floats) -> Array:
        """Return whether each unit vector is beyond the limit that the counter-examples set."""
        if self.landmarks.points.shape[1] == self.landmarks.classes:
            return np.zeros(len(points), bool)
        found = scores(self.landmarks.distances(points), self.landmarks.classes)
        return found.counter_ratio > self.calibration.counter_limit

    def verdicts(self, points: Array, distances: Array) -> Verdicts:
        """Judge samples by their unit vectors, and by their distances in the classifier."""
        xp, calibration = namespace(points), self.calibration
        worst = self._excess(points)
        novelty = self._as_novelty(worst)
        chances = softmax(distances, calibration.sharpness)
        best = xp.amax(chances, 1)
        known = sigmoid(calibration.known_odds - calibration.odds_fall * worst)
        ceiling = 1 / (1 + novelty.clip(max=100) ** CEILING_POWER)
        share = (xp.minimum(known, ceiling) / best).clip(max=1)
        unknown = (novelty > 1) | (share * best < self.min_confidence)
        return Verdicts(chances * share[:, None], novelty, unknown)
