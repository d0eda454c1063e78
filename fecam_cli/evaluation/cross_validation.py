"""How well a classifier knows the images that it has just learned, each while it is held out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.calibrating import estimate, fit_sharpness
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.held_out import ClassSamples, held_out_folds
from fecam_cli.classifier.incremental import IncrementalClassifier

MOST_RIVALS = 50  # of the earlier classes, which are fitted again for each fold
RIVALS_PER_PROBE = 5
PROBES_PER_CLASS = 20  # of the new images, by which those rivals are found
# An image looks mislabelled if another class is this many times as likely as its own.
SUSPECT_ODDS = 15.0


@dataclass(frozen=True)
class HeldOutAnswers:
    """The answers for one class's held-out images, and those that look mislabelled."""

    answers: dict[int, str] = field(default_factory=dict)  # by the image's row
    suspects: list[tuple[float, int, str]] = field(default_factory=list)  # log odds, row, answer

    def counts(self, rows: float = math.inf) -> Counter[str]:
        """Return how often each class was the answer, for all the images or the first `rows`."""
        return Counter(answer for row, answer in self.answers.items() if row < rows)


def far_classes(old: IncrementalClassifier, new: Mapping[str, Floats]) -> set[str]:
    """Return the classes that are too far from all the new images to take part in testing them."""
    if len(old.names) <= MOST_RIVALS:
        return set()
    probes = [rows[:: math.ceil(len(rows) / PROBES_PER_CLASS)] for rows in new.values()]
    points, means = on_sphere(np.concatenate(probes), old.space), old.centres.means
    distances = np.vecdot(means, means) - 2 * points @ means.T  # less each point's own length
    # How far each class is from being the nearest, for the probe on which it comes closest.
    margins = (distances - distances.min(axis=1, keepdims=True)).min(axis=0)
    rivals, names = min(RIVALS_PER_PROBE * len(points), MOST_RIVALS), old.names
    return {names[k] for k in np.argsort(margins, kind="stable")[rivals:]}.difference(new)


def cross_validate(
    classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
) -> dict[str, HeldOutAnswers]:
    """Return the answers for these samples of a classifier, each held out with its near twins.

    A class is tested only if it has an image to spare, and another class to be taken for.
    """
    names, reviews = classifier.names, dict[str, HeldOutAnswers]()
    if len(names) < 2:
        return reviews
    folds = list(held_out_folds(classifier, samples))
    sharpness = fit_sharpness(folds, estimate(classifier).sharpness)
    for fold in folds:
        for column, row, distances in zip(fold.columns, fold.rows, fold.distances, strict=True):
            review = reviews.setdefault(names[column], HeldOutAnswers())
            answer = review.answers[int(row)] = names[distances.argmin()]
            margin = float(distances[column] - distances.min())
            if sharpness * margin > math.log(SUSPECT_ODDS) * distances.mean():
                review.suspects.append((margin / distances.mean(), int(row), answer))
    return reviews
