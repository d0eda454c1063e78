"""Joining the moments of classes that may have images in common, which must count once."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier, Summary, loader
from fecam_cli.errors import some

log = logging.getLogger(__name__)


class _Overlap(NamedTuple):
    """How the images of a class stand to some others."""

    shares_some: bool
    lacks_some: bool
    has_others: bool


def _overlap(classifier: IncrementalClassifier, name: str, other: Summary) -> _Overlap:
    own = classifier.summary(name).fingerprints if name in classifier.appearances else NO_IMAGES
    known = np.isin(other.fingerprints, own)
    return _Overlap(bool(known.any()), not known.all(), not np.isin(own, other.fingerprints).all())


def overlapping(classifier: IncrementalClassifier, classes: Mapping[str, Summary]) -> list[str]:
    """The classes that have images in common with these, while each side has its own as well."""
    return [name for name, other in classes.items() if all(_overlap(classifier, name, other))]


def joined(
    classifier: IncrementalClassifier, classes: Mapping[str, Summary]
) -> IncrementalClassifier:
    """The classifier with these images too. It is exact for all but the `overlapping` classes."""
    if inexact := overlapping(classifier, classes):
        log.warning(
            "the result for %s is approximate: the images that both sides have cannot be taken out "
            "of their moments, so one side is weighed by its other images",
            some(inexact),
        )
    lessons = {}
    for name, other in classes.items():
        shares_some, lacks_some, has_others = _overlap(classifier, name, other)
        if not shares_some:
            lessons[name] = other
        elif lacks_some and has_others:
            new = np.setdiff1d(other.fingerprints, classifier.summary(name).fingerprints)
            lessons[name] = Summary(loader(other.moments().thinned(len(new))), new)
        elif lacks_some:
            classifier = classifier.replace_class(name, name, other)
    return classifier.add_moments(lessons) if lessons else classifier
