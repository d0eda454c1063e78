"""Fitting a `Calibration` to held-out samples, or estimating one from the moments alone.

The constants were chosen on validation rows, and docs/method.md gives the reasons.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.centres import Centres, on_sphere
from fecam_cli.classifier.confidence import (
    Calibration,
    Judge,
    Landmarks,
    Scores,
    excess,
    scores,
    sigmoid,
    softmax,
)
from fecam_cli.classifier.held_out import ClassSamples, Fold, held_out_folds
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import method_named
from fecam_cli.errors import CannotFitError

# A confidence expects this share of the samples to be of a like class that was never taught: so
# much for each class that was, within these bounds.
UNTAUGHT_PER_CLASS, UNTAUGHT_BOUNDS = 0.005, (0.05, 0.15)
# The shares of held-out samples that each limit keeps.
KEPT_BY_RATIO, KEPT_BY_DISTANCE, KEPT_BY_COUNTER_EXAMPLES = 0.955, 0.99, 0.975
# Few samples, or few classes, understate how far others may lie. So the ratio's limit is moved
# towards 1 by these numbers, over the number of samples and over the squared number of classes.
MARGIN_FOR_SAMPLES, MARGIN_FOR_CLASSES = 6.0, 2.0
WHOLE_CLASS_GAIN = 1.08  # on the sharpness, as a fold has learned only four fifths of a class
MOST_CLASSES, ENOUGH_SAMPLES = 50, 2000  # that are held out

# Where there are no samples to go by.
MANY_SAMPLES = 100  # in a class, beyond which its answers get no sharper
ESTIMATED_RATIO_LIMIT = 0.6  # of the way from the usual ratio to 1
ESTIMATED_ODDS, ESTIMATED_FALL = 4.0, 3.0


def estimate(classifier: IncrementalClassifier) -> Calibration:
    """Return the calibration that the moments alone suggest. Its limits are lenient."""
    centres, method = classifier.centres, method_named(classifier.formula.method)
    class_size = min(float(centres.counts.mean()), MANY_SAMPLES)
    usual_ratio = centres.variance / (centres.variance + centres.separation or 1.0)
    limit = usual_ratio + ESTIMATED_RATIO_LIMIT * (1 - usual_ratio)
    return Calibration(
        sharpness=method.sharpness * class_size**method.sharpness_growth,
        usual_distance=0.0,
        usual_ratio=usual_ratio,
        ratio_limit=_with_margin(limit, centres.counts.sum(), len(centres.counts)),
        foreign_limit=1.0,
        counter_limit=1.0,
        known_odds=ESTIMATED_ODDS,
        odds_fall=ESTIMATED_FALL,
    )


def _with_margin(ratio_limit: float, samples: float, classes: int) -> float:
    margin = min(MARGIN_FOR_SAMPLES / samples + MARGIN_FOR_CLASSES / classes**2, 1.0)
    return float(ratio_limit + margin * (1 - ratio_limit))


def _landmarks(classifier: IncrementalClassifier, centres: Centres) -> Landmarks:
    features = classifier.counter_examples.features.reshape(-1, classifier.feature_dim)
    return Landmarks.of(centres, on_sphere(features, classifier.space))


def judge_of(
    classifier: IncrementalClassifier,
    strictness: float | None = None,
    min_confidence: float | None = None,
) -> Judge:
    """Return the judge of a classifier's answers, with its fitted calibration if it has one."""
    return Judge(
        landmarks=_landmarks(classifier, classifier.centres),
        calibration=classifier.calibration or estimate(classifier),
        strictness=1.0 if strictness is None else strictness,
        min_confidence=min_confidence or 0.0,
    )


def classes_to_hold_out(names: Iterable[str]) -> list[str]:
    """Return those of these classes whose samples `calibrated` would use."""
    ordered = sorted(names)
    count = min(len(ordered), MOST_CLASSES)
    return [ordered[place * len(ordered) // count] for place in range(count)]


def log_losses(distances: Floats, columns: np.ndarray, sharpness: float) -> Floats:
    """Return −log of the chance that each sample's true class gets. A wrong label costs 7."""
    chances = softmax(distances, sharpness)[np.arange(len(columns)), columns]
    return -np.log(chances.astype(np.float64) + 1e-3)


def fit_sharpness(folds: Sequence[Fold], start: float) -> float:
    """Return the sharpness with the least log loss. Few samples leave it near its `start`."""

    def cost(log_factor: float) -> float:
        sharpness = start * math.exp(log_factor)
        loss = sum(log_losses(fold.distances, fold.columns, sharpness).sum() for fold in folds)
        return float(loss) + 2 * log_factor**2

    coarse = min(np.arange(-3, 3.1, 0.5), key=cost)
    return start * math.exp(min(coarse + np.arange(-0.3, 0.31, 0.05), key=cost))


class _HeldOut(NamedTuple):
    """Held-out samples as they are, or as if their own class had never been taught."""

    scores: Scores
    distances: Floats  # in the classifier


def _without_own_class(matrix: Floats, columns: np.ndarray) -> Floats:
    return matrix[np.arange(matrix.shape[1]) != columns[:, None]].reshape(len(matrix), -1)


def _as_known_and_untaught(
    classifier: IncrementalClassifier, folds: Sequence[Fold]
) -> list[_HeldOut]:
    """Return the samples as known ones and then, given enough classes, as untaught ones."""
    blocks = []
    for fold in folds:
        points = on_sphere(fold.features, classifier.space)
        centres = classifier.centres.without(points, fold.columns)
        blocks.append(_landmarks(classifier, centres).distances(points))
    plain, classes = np.concatenate(blocks), len(classifier.names)
    distances = np.concatenate([fold.distances for fold in folds])
    cases = [_HeldOut(scores(plain, classes), distances)]
    if classes > 2:
        columns = np.concatenate([fold.columns for fold in folds])
        found = scores(_without_own_class(plain, columns), classes - 1)
        cases.append(_HeldOut(found, _without_own_class(distances, columns)))
    return cases


def _fit_limits(known: Scores, landmarks: Landmarks, start: Calibration) -> Calibration:
    """Return `start` with limits that keep most of these samples of known classes."""
    ratio_limit = float(np.quantile(known.ratio, KEPT_BY_RATIO))
    farthest = float(np.quantile(known.nearest, KEPT_BY_DISTANCE))
    return replace(
        start,
        usual_ratio=float(np.median(known.ratio)),
        ratio_limit=_with_margin(ratio_limit, len(known.ratio), landmarks.classes),
        foreign_limit=max(1.0, farthest / (landmarks.foreign or 1.0)),
        counter_limit=max(1.0, float(np.quantile(known.counter_ratio, KEPT_BY_COUNTER_EXAMPLES))),
    )


def untaught_share(classes: int) -> float:
    """Return the share of samples of untaught classes that the confidence is calibrated for."""
    return float(np.clip(UNTAUGHT_PER_CLASS * classes, *UNTAUGHT_BOUNDS))


def _fit_odds(
    cases: Sequence[_HeldOut], is_right: np.ndarray, landmarks: Landmarks, start: Calibration
) -> Calibration:
    """Return `start` with the odds under which the confidences have the least log loss."""
    count = len(is_right)
    worst = np.concatenate([excess(each.scores, landmarks, start) for each in cases])
    best = np.concatenate([softmax(each.distances, start.sharpness).max(axis=1) for each in cases])
    is_right = np.concatenate([is_right, np.zeros(len(worst) - count, bool)])
    share = untaught_share(landmarks.classes)
    weights = np.where(np.arange(len(worst)) < count, 1, share / (1 - share))

    falls = np.arange(2, 7.1, 0.5)

    def best_fall(odds: float) -> tuple[float, float, float]:
        """Return the least cost at these odds, with the odds and the fall that give it."""
        confidence = np.minimum(best, sigmoid(odds - falls[:, None] * worst))
        losses = -np.log(np.where(is_right, confidence, 1 - confidence) + 1e-6) @ weights
        costs = losses + ((odds - start.known_odds) ** 2 + (falls - start.odds_fall) ** 2) / 4
        return costs.min(), odds, falls[costs.argmin()]

    _, odds, fall = min(map(best_fall, np.arange(1, 8.1, 0.25)))
    return replace(start, known_odds=float(odds), odds_fall=float(fall))


def _blend(fitted: Calibration, earlier: Calibration, weight: float) -> Calibration:
    before = vars(earlier)
    return Calibration(
        **{k: weight * value + (1 - weight) * before[k] for k, value in vars(fitted).items()}
    )


def calibrated(
    classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
) -> IncrementalClassifier:
    """Return the classifier with the calibration that its samples give, each while it is held out.

    Its calibration so far speaks for any classes that have no samples at hand.
    """
    try:
        return replace(classifier, calibration=_fit(classifier, samples))
    except CannotFitError:  # the settings do not bear a class with some samples fewer
        return classifier


def _fit(
    classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
) -> Calibration | None:
    names = classes_to_hold_out(name for name, each in samples.items() if len(each.testable_rows))
    chosen = {name: samples[name] for name in names}
    folds: list[Fold] = []
    for fold in held_out_folds(classifier, chosen):
        folds.append(fold)
        if sum(len(each.rows) for each in folds) >= ENOUGH_SAMPLES:
            break
    if not folds:
        return classifier.calibration

    estimated, landmarks = estimate(classifier), _landmarks(classifier, classifier.centres)
    cases = _as_known_and_untaught(classifier, folds)
    columns = np.concatenate([each.columns for each in folds])
    sharpness = WHOLE_CLASS_GAIN * fit_sharpness(folds, estimated.sharpness)
    fitted = replace(estimated, sharpness=sharpness)
    fitted = _fit_limits(cases[0].scores, landmarks, fitted)
    if len(cases) > 1:
        fitted = _fit_odds(cases, cases[0].distances.argmin(axis=1) == columns, landmarks, fitted)
    share = len(chosen) / min(len(classifier.names), MOST_CLASSES)
    blended = _blend(fitted, classifier.calibration or estimated, share)
    return replace(blended, usual_distance=float(cases[0].distances.mean(dtype=np.float64)))
