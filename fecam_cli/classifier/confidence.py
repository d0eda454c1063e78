"""From distances to a confidence, and to "none of these". docs/method.md has the reasons.

Both rest on one yardstick: the mean distance of a class's samples to the other classes. It is
measured on points drawn from the moments, so it needs no image and follows any change of classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.method import method_named
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import inverse_tukey
from fecam_cli.classifier.triangles import unpack_symmetric

if TYPE_CHECKING:
    from fecam_cli.classifier.incremental import IncrementalClassifier

MOST_PROBED_CLASSES, PROBE_POINTS = 32, 128  # from which the yardstick is measured
MANY_SAMPLES = 100  # in a class, beyond which its answers get no sharper
SPREAD_POWER = 0.4
# A few images of a few classes understate how far others may lie, so the threshold gets a margin.
SMALL_SAMPLE_MARGIN, LARGEST_MARGIN = 20.0, 0.6


@dataclass(frozen=True)
class Calibration:
    """The two numbers that turn one classifier's distances into confidence and novelty."""

    sharpness: float  # a class's probability is proportional to exp(−sharpness·distance)
    unknown_threshold: float  # the distance beyond which a sample is like none of the classes

    def stricter(self, strictness: float | None) -> "Calibration":
        """Return a copy whose limit is divided by `--strictness`. At 0, nothing is unknown."""
        if strictness is None:
            return self
        if strictness == 0:
            return replace(self, unknown_threshold=np.inf)
        return replace(self, unknown_threshold=self.unknown_threshold / strictness)

    def probabilities(self, distances: Floats) -> Floats:
        """Return the softmax of the distances: (samples, classes), with rows that sum to 1."""
        margins = distances.astype(np.float64) - distances.min(axis=1, keepdims=True)
        weights = np.exp(-self.sharpness * margins)
        return weights / weights.sum(axis=1, keepdims=True)

    def novelty(self, distances: Floats) -> Floats:
        """Return each sample's least distance over the limit. Above 1, the sample is unknown."""
        return distances.min(axis=1).astype(np.float64) / self.unknown_threshold


def _draw_deviations(moments: Moments, noise: Floats) -> Floats:
    """Turn rows of standard normal noise into deviations with the covariance of a class.

    The result depends on the scatter alone, and not on the signs of its stored directions.
    """
    if moments.scatter is not None:
        scatter = unpack_symmetric(moments.scatter)
        scatter[np.diag_indices(len(scatter))] += 1e-5 * scatter.trace() / len(scatter)
        return noise @ np.linalg.cholesky(scatter).T / moments.count**0.5
    rows = moments.scatter_rows
    lengths = np.linalg.norm(rows, axis=1).clip(min=1e-300)
    drawn = (noise @ rows.T / lengths) @ rows
    if moments.residual is not None:
        drawn = drawn + noise[:, ::-1] * moments.residual**0.5  # reversed, to be other noise
    return drawn / moments.count**0.5


def _spread_factor(to_others: Floats, usual_spread: float | None) -> float:
    """Return a factor on the sharpness: above 1 where distances differ less than is usual.

    `to_others` is each probe point's distances to the other classes: (points, classes − 1).
    """
    others = to_others.shape[1]
    if usual_spread is None or others < 3:
        return 1.0
    spread = max(to_others.std(axis=1).mean() / to_others.mean(), usual_spread / 10)
    return float(usual_spread / spread) ** (SPREAD_POWER * (1 - 3 / (others + 1)))


def _draw_probes(
    classifier: "IncrementalClassifier", names: list[str], per_class: int, random_signs: bool
) -> tuple[Floats, list[int]]:
    """Return features drawn from the moments of each of these classes, and the classes' sizes."""
    rng = np.random.default_rng(0)
    points, counts = [], []
    for name in names:
        moments = classifier.summary(name).moments()
        noise = rng.standard_normal((per_class, moments.feature_dim))
        deviations = _draw_deviations(moments, noise)
        if random_signs:  # which gives points that the classifier has not fitted
            deviations *= rng.choice([-1, 1], deviations.shape)
        points.append(moments.center + deviations)
        counts.append(moments.count)
    return inverse_tukey(np.concatenate(points), classifier.space.power), counts


def calibrate(
    classifier: "IncrementalClassifier", distances: Callable[[Floats], Floats]
) -> Calibration:
    """Measure a classifier's calibration. `distances` scores features against its `names`."""
    names = classifier.names
    constants = method_named(classifier.formula.method).calibration_constants
    stride = math.ceil(len(names) / MOST_PROBED_CLASSES)
    columns = np.argsort(names)[::stride]
    per_class = PROBE_POINTS // len(columns)
    random_signs = constants.overfits or len(names) == 1
    probes, counts = _draw_probes(classifier, [names[k] for k in columns], per_class, random_signs)

    to_others = distances(probes)
    if len(names) > 1:
        is_other_class = np.repeat(columns, per_class)[:, None] != np.arange(len(names))
        to_others = to_others[is_other_class].reshape(len(probes), -1)
    yardstick = float(to_others.mean())
    if sum(counts) < 2 or not yardstick > 0:  # one image says nothing of how images vary
        return Calibration(sharpness=0.0, unknown_threshold=np.inf)

    class_size = min(sum(counts) / len(counts), MANY_SAMPLES)
    sharpness = constants.sharpness * class_size**constants.sharpness_growth
    sharpness *= _spread_factor(to_others, constants.usual_spread)
    threshold = constants.unknown_threshold * class_size**constants.threshold_growth
    threshold += min(SMALL_SAMPLE_MARGIN / (class_size * len(names) ** 2), LARGEST_MARGIN)
    return Calibration(sharpness=sharpness / yardstick, unknown_threshold=threshold * yardstick)
