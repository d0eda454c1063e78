"""One step of teaching: the classifier that some photos make, and the writing of it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.classifier.incremental import Fingerprints, IncrementalClassifier
from fecam_cli.data.samples import Indices
from fecam_cli.errors import counted, some
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.indexing import made_exact
from fecam_cli.run.writer import Undoable
from fecam_cli.store.features import Features
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addition:
    """A classifier and its index after they have taken in some photos."""

    classifier: IncrementalClassifier
    index: PhotoIndex
    by_class: Mapping[str, tuple[Features, Fingerprints]]  # the new photos
    description: str | None  # None if there are none

    @classmethod
    def of(
        cls,
        before: IncrementalClassifier,
        index: PhotoIndex,
        rows_by_class: Mapping[str, Indices],
        photos: PhotoIndex,
    ) -> Self:
        """Return the addition in which each class learns those rows of `photos`."""
        by_class = {
            name: (photos.features[rows], photos.fingerprints[rows])
            for name, rows in rows_by_class.items()
        }
        if not by_class:
            return cls(before, index, {}, None)
        index = index.joined(photos)
        classifier = before.add_features(by_class).without_counter_examples(photos.fingerprints)
        if promoted := len(before.counter_examples) - len(classifier.counter_examples):
            log.info("Taking %s as a class's photos instead", counted(promoted, "counter-example"))
        known = [name for name in by_class if name in before.appearances]
        classifier, exact = made_exact(classifier, index, known)
        if inexact := [name for name in known if name not in exact and before.is_truncated(name)]:
            log.info(
                "With --rank, a class keeps only the main ways in which its photos differ. So the "
                "new photos of %s are merged approximately",
                some(inexact),
            )
        description = f"the adding of {counted(len(photos), 'image')} to {some(by_class)}"
        return cls(classifier, index, by_class, description)


def _how_it_answers(header: StatsHeader) -> object:
    return header.formula, header.min_confidence, header.keeps_index


def learn_and_save(
    context: Context, header: StatsHeader, addition: Addition, with_new_backbone: bool = False
) -> Change:
    """Write the classifier of an addition, as a step for `undo`.

    `header` may bring other settings. `with_new_backbone`, `undo` also removes the run's backbone.
    """
    files, classifier, by_class = context.files, addition.classifier, addition.by_class
    description = addition.description
    if description is None:
        if files.stats is None or _how_it_answers(header) == _how_it_answers(files.stats):
            return Change(description=None, classes=classifier.names)
        description = "the change of the classifier's settings"
    backend = fitting_backend(context.asked.device, 0, len(by_class), header.source.width)
    most_models_hold = 2 * len(classifier.models) > len(classifier.names)
    new_files = [context.directory.backbone] if with_new_backbone else []
    with context.writer.changing(files, Undoable(description, also_removes=new_files)):
        context.writer.write_classifier(
            files,
            header.with_added(by_class),
            classifier,
            backend,
            most_models_hold,
            addition.index,
        )
    log.debug(
        "The classifier's method is %s (%s)", header.formula.method, header.formula.describe()
    )
    gained = {name: len(features) for name, (features, _) in by_class.items()}
    return Change(description=description, classes=classifier.names, gained=gained)
