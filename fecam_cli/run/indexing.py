"""What the index of photos gives a classifier: exact classes, and samples to hold out."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from fecam_cli.classifier.calibrating import classes_to_hold_out
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import NO_IMAGES, Fingerprints, IncrementalClassifier
from fecam_cli.data.containers import Member
from fecam_cli.data.samples import ImageSource, Samples
from fecam_cli.store.features import Features
from fecam_cli.store.photo_index import PhotoIndex

MOST_HELD_OUT = 256  # of one class's earlier photos


def _file_of(image: ImageSource) -> Path | None:
    """Return the absolute path of the file that has an image, unless it is only in memory."""
    if isinstance(image, Member):
        return image.container.path.absolute()
    return image.absolute() if isinstance(image, Path) else None


def index_of(photos: Samples, features: Features) -> PhotoIndex:
    """Return the index of photos that `embed_samples` has read."""
    files = [_file_of(image) for image in photos.images_of()]
    return PhotoIndex.of(np.asarray(photos.fingerprints), files, features)


def all_fingerprints(classifier: IncrementalClassifier) -> Fingerprints:
    """Return the fingerprints of all of a classifier's photos, and of its counter-examples."""
    of_classes = [each.fingerprints for each in classifier.summaries.values()]
    return np.concatenate([*of_classes, classifier.counter_examples.fingerprints])


def classes_having(
    classifier: IncrementalClassifier, photos: Fingerprints
) -> dict[str, Fingerprints]:
    """Return the classes that have any of these photos, each with those that it has."""
    wanted, found = set(photos.tolist()), {}
    for name in classifier.names:
        own = wanted.intersection(classifier.summary(name).fingerprints.tolist())
        if own:
            found[name] = np.array(sorted(own), np.uint64)
    return found


def samples_of(classifier: IncrementalClassifier, index: PhotoIndex, name: str) -> ClassSamples:
    """Return the features that the index has of some of a class's photos, the testable first."""
    is_known = name in classifier.appearances
    rows = index.rows(classifier.summary(name).fingerprints if is_known else NO_IMAGES)
    is_trained_on = classifier.is_trained_on(index.fingerprints[rows])
    chosen = np.argsort(is_trained_on, kind="stable")[:MOST_HELD_OUT]
    return ClassSamples(index.features[rows[chosen]], ~is_trained_on[chosen])


def calibration_samples(
    classifier: IncrementalClassifier, index: PhotoIndex
) -> dict[str, ClassSamples]:
    """Return the photos that a classifier's confidence is to be fitted on, by class."""

    def is_testable(name: str) -> bool:
        rows = index.rows(classifier.summary(name).fingerprints)
        return not classifier.is_trained_on(index.fingerprints[rows]).all()

    names = classes_to_hold_out(filter(is_testable, classifier.names if len(index) else ()))
    return {name: samples_of(classifier, index, name) for name in names}


def can_measure(classifier: IncrementalClassifier, index: PhotoIndex, photos: Fingerprints) -> bool:
    """Return whether a class of these photos can be had exactly from the index."""
    return classifier.formula.merge == "exact" and index.has_all(photos)


def measured_anew(
    classifier: IncrementalClassifier, index: PhotoIndex, classes: Mapping[str, Fingerprints]
) -> IncrementalClassifier:
    """Return the classifier in which each of its `classes` has just those photos of the index."""
    summaries = {}
    for name, photos in classes.items():
        rows = index.rows(photos)
        summaries[name] = classifier.summarize(name, index.features[rows], index.fingerprints[rows])
    return classifier.with_summaries_of(summaries) if summaries else classifier


def made_exact(
    classifier: IncrementalClassifier, index: PhotoIndex, changed: Iterable[str]
) -> tuple[IncrementalClassifier, Collection[str]]:
    """Measure anew each `changed` class whose photos are all in the index.

    Returns the classifier, and the names of those classes. They are what one `add` would have made.
    """
    whole = {}
    for name in changed:
        if name in classifier.appearances and classifier.is_all_taught(name):
            photos = classifier.summary(name).fingerprints
            if can_measure(classifier, index, photos):
                whole[name] = photos
    return measured_anew(classifier, index, whole), whole.keys()
