"""Cross-validation: how a classifier answers for its own samples, while it has not learned them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.incremental import IncrementalClassifier, Summary
from fecam_cli.classifier.moments import Moments, measure, subtract_quickly
from fecam_cli.classifier.twins import deal, twin_groups

FOLDS = 5


class ClassSamples(NamedTuple):
    """The features of some or all of the samples that one class has learned."""

    features: Floats
    # Which of them may be held out, if not all. One that the network was trained on may not.
    is_testable: NDArray[np.bool_] | None = None

    @property
    def testable_rows(self) -> NDArray[np.intp]:
        if self.is_testable is None:
            return np.arange(len(self.features))
        return np.flatnonzero(self.is_testable)


@dataclass(frozen=True)
class Fold:
    """Some samples, and their distances in a classifier that has learned all the others."""

    columns: NDArray[np.intp]  # of each sample's class, in the classifier's `names`
    rows: NDArray[np.intp]  # of each sample, in its class's `features`
    features: Floats
    distances: Floats  # (samples, classes)


def _assign_folds(
    classifier: IncrementalClassifier, samples: ClassSamples, count: int, first_fold: int
) -> NDArray[np.intp]:
    """Return the fold of each sample of a class that has `count` in all; -1 if it has none."""
    folds, rows = np.full(len(samples.features), -1), samples.testable_rows
    if count < 2 or not len(rows):
        return folds
    groups = twin_groups(on_sphere(samples.features[rows], classifier.space))
    needed = math.ceil(FOLDS * len(rows) / count)  # so that each holds out a fifth of the class
    turn = first_fold if needed == FOLDS else 0  # small classes leave different folds empty
    folds[rows] = (deal(groups, needed) + turn) % FOLDS
    return folds


def _moments_without(
    classifier: IncrementalClassifier, name: str, features: Floats, count: int, held: np.ndarray
) -> Moments:
    """Return the moments of a class of `count` samples without the `held` ones of `features`."""
    space = classifier.space
    if len(features) == count:
        return measure(name, features[~held], space).truncated(space.rank)
    whole = classifier.summary(name).moments()
    return subtract_quickly(whole, measure(name, features[held], space))


def held_out_folds(
    classifier: IncrementalClassifier, samples: Mapping[str, ClassSamples]
) -> Iterator[Fold]:
    """Yield up to five folds, in which each testable sample is held out once, with its near twins.

    The only sample of a class is never held out.
    """
    columns = {name: column for column, name in enumerate(classifier.names)}
    counts = {name: int(classifier.centres.counts[columns[name]]) for name in samples}
    folds = {
        name: _assign_folds(classifier, samples[name], counts[name], turn)
        for turn, name in enumerate(sorted(samples))
    }
    for fold in range(FOLDS):
        held = {name: own == fold for name, own in folds.items() if fold in own}
        if not held:
            continue
        rest = {}
        for name, mask in held.items():
            features = samples[name].features
            rest[name] = Summary(
                partial(_moments_without, classifier, name, features, counts[name], mask)
            )
        features = np.concatenate([samples[name].features[mask] for name, mask in held.items()])
        yield Fold(
            columns=np.repeat([columns[name] for name in held], [m.sum() for m in held.values()]),
            rows=np.concatenate([np.flatnonzero(mask) for mask in held.values()]),
            features=features,
            distances=classifier.with_summaries_of(rest).loaded_if_small().distances(features),
        )
