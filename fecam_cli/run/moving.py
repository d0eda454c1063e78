"""The classifier that results when photos come, go, or move between classes. It writes nothing."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from fecam_cli.classifier.incremental import (
    NO_IMAGES,
    CounterExamples,
    Fingerprints,
    IncrementalClassifier,
)
from fecam_cli.errors import FecamError
from fecam_cli.run.indexing import all_fingerprints, classes_having, made_exact
from fecam_cli.store.photo_index import PhotoIndex


class Outside(Enum):
    """Where a photo can be if it is in no class."""

    NO_CLASS = "none"  # it is a counter-example
    UNTAUGHT = "untaught"


Target = str | Outside  # a class by its name, or a place outside all classes


@dataclass(frozen=True, kw_only=True)
class Moves:
    """A classifier and its index, after some photos have moved."""

    classifier: IncrementalClassifier
    index: PhotoIndex
    counts: dict[Target, int]  # of the photos that each target has gained
    changed: list[str]  # the classes that have gained or lost any
    exact: Collection[str]  # those of them that were measured anew from their photos
    relabelled: Fingerprints  # the photos that had been taught as something else


def owners_of(classifier: IncrementalClassifier) -> dict[int, Target]:
    """Return where each of a classifier's photos is, by its fingerprint."""
    outside = classifier.counter_examples.fingerprints.tolist()
    owners: dict[int, Target] = dict.fromkeys(outside, Outside.NO_CLASS)
    for (_, name), summary in classifier.summaries.items():
        owners |= dict.fromkeys(summary.fingerprints.tolist(), name)
    return owners


def without_photos(
    classifier: IncrementalClassifier, name: str, photos: PhotoIndex
) -> IncrementalClassifier:
    """Return the classifier once a class has lost those of `photos` that it has."""
    learned = classifier.summary(name).fingerprints
    rows = photos.rows(learned)
    times_learned = Counter(learned.tolist())  # a data set may have held an image twice
    rows = np.repeat(rows, [times_learned[each] for each in photos.fingerprints[rows].tolist()])
    return classifier.unlearn(name, photos.features[rows], photos.fingerprints[rows])


def moved(
    old: IncrementalClassifier,
    index: PhotoIndex,
    photos: PhotoIndex,
    wishes: Mapping[Target, Fingerprints],
) -> Moves:
    """Return the moves after which each target has its `photos`, and no other one has them."""
    counter_examples, known = old.counter_examples.fingerprints, all_fingerprints(old)
    new, counts, relabelled = old, dict[Target, int](), [NO_IMAGES]
    changed: list[str] = []
    losses: dict[str, Fingerprints] = {}
    for target, wished in wishes.items():
        owners = classes_having(old, wished)
        if isinstance(target, str):
            there = owners.pop(target, NO_IMAGES)
        else:
            there = counter_examples if target is Outside.NO_CLASS else np.setdiff1d(wished, known)
        coming = photos.take(photos.rows(np.setdiff1d(wished, there)))
        for owner, lost in owners.items():
            losses[owner] = np.union1d(losses.get(owner, NO_IMAGES), lost)

        if target is Outside.NO_CLASS:
            new = new.with_counter_examples(CounterExamples(coming.features, coming.fingerprints))
        else:
            new = new.without_counter_examples(wished)
        moving = np.unique(np.concatenate([coming.fingerprints, *owners.values()]))
        if len(moving):
            counts[target] = len(moving)
            relabelled.append(np.intersect1d(moving, known))
        if isinstance(target, str) and len(coming):
            new = new.add_features({target: (coming.features, coming.fingerprints)})
            changed.append(target)

    for owner, lost in losses.items():  # last, so that a class can swap all its photos
        new = without_photos(new, owner, photos.take(photos.rows(lost)))
    if not new.names:
        raise FecamError("that would leave no class", "use `fecam forget` for the last one")
    index, changed = index.joined(photos), list(dict.fromkeys([*losses, *changed]))
    new, exact = made_exact(new, index, changed)
    return Moves(
        classifier=new,
        index=index,
        counts=counts,
        changed=changed,
        exact=exact,
        relabelled=np.concatenate(relabelled),
    )
