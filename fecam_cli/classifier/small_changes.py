"""A few photos more or less among many classes, for which only their own classes are fitted again.

The calibration and a method's prior are learned from all classes, and a few photos hardly move
them. So they stay as they are until the changes add up. docs/method.md says what that costs.
"""

from dataclasses import replace

import numpy as np

from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier
from fecam_cli.classifier.method import method_named

FEW_CLASSES = 50  # up to which every change fits all of them again
SMALL_SHARE = 0.01  # of the photos, which may come or go before all classes are fitted again


def sparing_other_classes(
    old: IncrementalClassifier, new: IncrementalClassifier
) -> IncrementalClassifier:
    """Return `new` with the prior and the unchanged models of `old`, if it differs only a little.

    Otherwise, return `new` as it is.
    """
    if len(old.names) <= FEW_CLASSES or not _only_photos_changed(old, new):
        return new
    # A class loses its cached centre when its photos change.
    changed = {name for name in new.names if name not in new.cached_centres}
    count = old.unsettled + sum(_photos_changed(old, new, name) for name in changed)
    if count > SMALL_SHARE * sum(len(each.fingerprints) for each in old.summaries.values()):
        return new
    models = {name: model for name, model in old.models.items() if name not in changed}
    return replace(
        new, models=models, shared=old.shared, prior=old.prior, unsettled=count, keeps_prior=True
    )


def _only_photos_changed(old: IncrementalClassifier, new: IncrementalClassifier) -> bool:
    """Return whether all that `old` has fitted could serve `new`, but for some classes' models."""
    can_fit_one = old.prior is not None or method_named(old.formula.method).independent_classes
    counter_examples = old.counter_examples.fingerprints, new.counter_examples.fingerprints
    return (
        can_fit_one
        and new.formula == old.formula
        and old.cached_centres.keys() == old.appearances.keys() <= new.appearances.keys()
        and np.array_equal(*counter_examples)
    )


def _photos_changed(old: IncrementalClassifier, new: IncrementalClassifier, name: str) -> int:
    before = old.summary(name).fingerprints if name in old.appearances else NO_IMAGES
    return len(np.setxor1d(before, new.summary(name).fingerprints))
