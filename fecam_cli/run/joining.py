"""Joining classes that may have images in common, which must count once."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.incremental import (
    NO_IMAGES,
    Fingerprints,
    IncrementalClassifier,
    Summary,
    loader,
)
from fecam_cli.errors import some
from fecam_cli.run.indexing import can_measure, measured_anew
from fecam_cli.store.photo_index import PhotoIndex

log = logging.getLogger(__name__)


class _Overlap(NamedTuple):
    """How the images of a class ("ours") stand to those that are to join it ("theirs")."""

    some_are_shared: bool
    some_are_only_theirs: bool
    some_are_only_ours: bool


def _overlap(classifier: IncrementalClassifier, name: str, other: Summary) -> _Overlap:
    ours = classifier.summary(name).fingerprints if name in classifier.appearances else NO_IMAGES
    is_shared = np.isin(other.fingerprints, ours)
    return _Overlap(
        some_are_shared=bool(is_shared.any()),
        some_are_only_theirs=not is_shared.all(),
        some_are_only_ours=not np.isin(ours, other.fingerprints).all(),
    )


def overlapping(classifier: IncrementalClassifier, classes: Mapping[str, Summary]) -> list[str]:
    """Return the classes that share some images with these, while each side has its own too."""
    return [name for name, other in classes.items() if all(_overlap(classifier, name, other))]


def joinable_from_index(
    classifier: IncrementalClassifier, index: PhotoIndex, classes: Mapping[str, Summary]
) -> dict[str, Fingerprints]:
    """Return the known classes that gain photos, if the index has all that each will then have."""
    found = {}
    for name, other in classes.items():
        if name in classifier.appearances and classifier.is_all_taught(name):
            ours = classifier.summary(name).fingerprints
            both = np.union1d(ours, other.fingerprints)
            has_all = all(can_measure(classifier, index, s) for s in (ours, other.fingerprints))
            if has_all and len(both) > len(ours):
                found[name] = both
    return found


def joined(
    classifier: IncrementalClassifier,
    classes: Mapping[str, Summary],
    index: PhotoIndex,
    from_index: Mapping[str, Fingerprints],
) -> IncrementalClassifier:
    """Return the classifier with these images too. Some classes are measured `from_index`.

    The others are joined by their moments, which is inexact for `overlapping` ones.
    """
    classifier = measured_anew(classifier, index, from_index)
    if inexact := overlapping(classifier, classes):
        log.warning(
            "the result for %s is approximate: both sides have some of the same images, and "
            "without the photos those cannot be taken out of one side exactly",
            some(inexact),
        )
    to_add = {}
    for name, other in classes.items():
        overlap = _overlap(classifier, name, other)
        if not overlap.some_are_shared:
            to_add[name] = other
        elif all(overlap):  # take their new images to be spread as all of theirs are
            new = np.setdiff1d(other.fingerprints, classifier.summary(name).fingerprints)
            to_add[name] = Summary(loader(other.moments().subsampled(len(new))), new)
        elif overlap.some_are_only_theirs:  # they have all of ours, and more
            classifier = classifier.replace_class(name, name, other)
    return classifier.add_moments(to_add) if to_add else classifier
