"""Joining the moments of classes that may have images in common, which must count once."""

import logging
from collections.abc import Mapping

import numpy as np

from fecam_cli.classifier.incremental import IncrementalClassifier, Summary, loader
from fecam_cli.errors import some

log = logging.getLogger(__name__)


def _shared(classifier: IncrementalClassifier, name: str, other: Summary) -> tuple[int, bool, bool]:
    """How many of `other`'s images a class has, whether it lacks any, and whether it has others."""
    if name not in classifier.appearances:
        return 0, True, False
    own = classifier.summary(name).fingerprints
    count = int(np.isin(other.fingerprints, own).sum())
    return (
        count,
        not count or count < len(other.fingerprints),
        not np.isin(own, other.fingerprints).all(),
    )


def overlapping(classifier: IncrementalClassifier, classes: Mapping[str, Summary]) -> list[str]:
    """The classes that have images in common with these, while each side has its own as well."""
    return [name for name, other in classes.items() if all(_shared(classifier, name, other))]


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
        count, lacks_some, has_others = _shared(classifier, name, other)
        if not count:
            lessons[name] = other
        elif lacks_some and has_others:
            new = np.setdiff1d(other.fingerprints, classifier.summary(name).fingerprints)
            lessons[name] = Summary(loader(other.moments().thinned(len(new))), new)
        elif lacks_some:
            classifier = classifier.recast(name, name, other)
    return classifier.teach(lessons) if lessons else classifier
