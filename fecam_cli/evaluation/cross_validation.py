"""How well a classifier will know the images that it is about to learn, each while held out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import calibrate
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier

FOLDS = 5
MOST_RIVALS = 50  # of the earlier classes, which are fitted again for each fold
PROBES_PER_CLASS = 20  # of the new images, by which those rivals are found
# An image looks mislabelled if another class is this many times as likely as its own.
SUSPECT_ODDS = 15.0


@dataclass(frozen=True)
class HeldOutAnswers:
    """The answers for one class's held-out images, and those that look mislabelled."""

    answers: Counter[str] = field(default_factory=Counter)
    suspects: list[tuple[float, int, str]] = field(default_factory=list)  # log odds, row, answer


def _with_rivals_only(
    old: IncrementalClassifier, new: Mapping[str, Floats]
) -> IncrementalClassifier:
    """Return the classifier without the classes that are far from all the new images."""
    if len(old.names) > MOST_RIVALS:
        probes = [rows[:: math.ceil(len(rows) / PROBES_PER_CLASS)] for rows in new.values()]
        distances = old.distances(np.concatenate(probes))
        # How far each class is from being the answer, for the probe on which it comes closest.
        margins = (distances - distances.min(axis=1, keepdims=True)).min(axis=0)
        far = [old.names[k] for k in np.argsort(margins, kind="stable")[MOST_RIVALS:]]
        old = old.forget(set(far).difference(new))
    return old.loaded()


def _assign_folds(new: Mapping[str, Floats], tested: list[str]) -> dict[str, NDArray[np.int64]]:
    """Return the fold of each image, by class; -1 in a class that is not tested.

    A fold is a run of neighbouring images, so that those taken together tend to stay together.
    """
    folds = {name: np.full(len(rows), -1) for name, rows in new.items()}
    for offset, name in enumerate(tested):  # small classes take their turns in different folds
        size = len(new[name])
        folds[name] = (np.arange(size) * FOLDS // size + offset) % FOLDS
    return folds


def cross_validate(
    old: IncrementalClassifier, new: Mapping[str, Floats]
) -> dict[str, HeldOutAnswers]:
    """Classify each `new` feature by `old` plus the other folds, and return a review by class.

    A class is reviewed only if it has an image to spare, and another class to be taken for.
    """
    tested = [name for name, rows in new.items() if len(rows) > 1 or name in old.appearances]
    if not tested or len({*old.names, *new}) < 2:
        return {}
    folds = _assign_folds(new, tested)
    old = _with_rivals_only(old, new)
    reviews = {name: HeldOutAnswers() for name in tested}
    for fold in range(FOLDS):
        held_out = [(name, row) for name in tested for row in np.flatnonzero(folds[name] == fold)]
        if not held_out:
            continue
        kept = {name: rows[folds[name] != fold] for name, rows in new.items()}
        training = {name: (rows, NO_IMAGES) for name, rows in kept.items() if len(rows)}
        model = old.add_features(training).in_memory()
        names, sharpness = model.names, calibrate(model, model.distances).sharpness
        columns = {name: column for column, name in enumerate(names)}
        matrix = model.distances(np.stack([new[name][row] for name, row in held_out]))
        for (name, row), distances in zip(held_out, matrix, strict=True):
            answer = names[distances.argmin()]
            reviews[name].answers[answer] += 1
            log_odds = sharpness * float(distances[columns[name]] - distances.min())
            if log_odds > np.log(SUSPECT_ODDS):
                reviews[name].suspects.append((log_odds, int(row), answer))
    return reviews
