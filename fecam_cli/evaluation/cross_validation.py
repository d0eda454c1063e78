"""How well a classifier will know the images that it is about to learn, each while held out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import calibrate
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier

FOLDS = 5
MOST_RIVALS = 50  # of the earlier classes, which are fitted again for each fold
# An image looks mislabelled if another class is this many times as likely as its own.
SUSPECT_ODDS = 15.0


@dataclass(frozen=True)
class Review:
    """What became of one class's held-out images."""

    answers: Counter[str] = field(default_factory=Counter)
    suspects: list[tuple[float, int, str]] = field(default_factory=list)  # log odds, row, answer


def _with_rivals_only(
    old: IncrementalClassifier, new: Mapping[str, Floats]
) -> IncrementalClassifier:
    """The classifier without the classes that are far from all the new images."""
    if len(old.names) > MOST_RIVALS:
        probes = np.concatenate([rows[:: -(-len(rows) // 20)] for rows in new.values()])
        distances = old.distances(probes)
        closeness = (distances - distances.min(axis=1, keepdims=True)).min(axis=0)
        far = [old.names[k] for k in np.argsort(closeness, kind="stable")[MOST_RIVALS:]]
        old = old.forget(set(far).difference(new))
    return old.loaded()


def cross_validate(old: IncrementalClassifier, new: Mapping[str, Floats]) -> dict[str, Review]:
    """A review of each class that has an image to spare, and another class to be taken for.

    A fold is a run of neighbouring images, so that those taken together tend to stay together.
    """
    if len({*old.names, *new}) < 2:
        return {}
    tested = [name for name, rows in new.items() if len(rows) > 1 or name in old.appearances]
    folds = {name: np.full(len(rows), -1) for name, rows in new.items()}
    for place, name in enumerate(tested):  # small classes take their turns in different folds
        folds[name] = (np.arange(size := len(new[name])) * FOLDS // size + place) % FOLDS
    old, reviews = _with_rivals_only(old, new) if tested else old, {n: Review() for n in tested}
    for fold in range(FOLDS):
        held_out = [(name, row) for name in tested for row in np.flatnonzero(folds[name] == fold)]
        if not held_out:
            continue
        kept = {name: rows[folds[name] != fold] for name, rows in new.items()}
        model = old.add_features(
            {name: (rows, NO_IMAGES) for name, rows in kept.items() if len(rows)}
        )
        model = model.in_memory()
        names, sharpness = model.names, calibrate(model, model.distances).sharpness
        columns = {name: column for column, name in enumerate(names)}
        matrix = model.distances(np.stack([new[name][row] for name, row in held_out]))
        for (name, row), distances in zip(held_out, matrix, strict=True):
            reviews[name].answers[answer := names[distances.argmin()]] += 1
            odds = sharpness * float(distances[columns[name]] - distances.min())
            if odds > np.log(SUSPECT_ODDS):
                reviews[name].suspects.append((odds, int(row), answer))
    return reviews
