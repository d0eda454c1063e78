"""What `add` finds out about the photos that it learns: what to expect, and what to mend."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.errors import CannotFitError
from fecam_cli.evaluation.cross_validation import HeldOutAnswers, cross_validate, far_classes
from fecam_cli.run.changes import Added, Suspect
from fecam_cli.run.indexing import MOST_HELD_OUT, samples_of
from fecam_cli.store.photo_index import PhotoIndex

log = logging.getLogger(__name__)

# A class needs more photos if it has fewer than the first number, or fewer than the second and an
# accuracy below the third.
FEWEST_PHOTOS, ENOUGH_PHOTOS, GOOD_ACCURACY = 5, 20, 90
# Two classes cannot be told apart if this share of their photos is taken for the other one.
INDISTINCT_SHARE, FEWEST_MISTAKES = 0.25, 3
# A class overlaps an earlier one if it takes this share of its photos. It does so too if their
# means are this near, as a share of the usual distance: photos of one day hide such an overlap.
TAKEN_SHARE, NEAR_MEANS = 0.2, 0.35


def whereabouts(samples: Samples, row: int) -> str:
    """Return the path of an image, or the name that it has in memory."""
    rows = slice(row, row + 1)
    (image,) = samples.images_of(rows)
    return samples.ids_of(rows)[0] if isinstance(image, np.ndarray) else str(image)


@dataclass(frozen=True)
class Review:
    """The answers for the new photos and for earlier ones, each while it was held out."""

    photos: Samples  # the new ones. They come first among the rows of their class
    answers: Mapping[str, HeldOutAnswers]
    near: Mapping[str, list[str]]  # for each new class, an earlier one whose mean is near its own
    earlier: frozenset[str]  # the classes that there were before

    def completed(self, added: Added) -> Added:
        """Return the report on one class, with all that the review says of it."""
        name = str(added.label)
        rows = self.photos.by_class.get(name, np.empty(0, int))
        if not len(rows):
            return added
        own = self.answers.get(name, HeldOutAnswers())
        counts = own.counts(len(rows))
        accuracy = 100 * counts[name] / counts.total() if counts else None
        is_weak = accuracy is not None and accuracy < GOOD_ACCURACY
        indistinct = self._indistinct_from(name)  # so a mistake says nothing of the label
        return replace(
            added,
            tested=counts.total(),
            accuracy=accuracy,
            confused_with={other: n for other, n in counts.most_common() if other != name},
            suspects=[
                Suspect(whereabouts(self.photos, rows[row]), answer)
                for _, row, answer in sorted(own.suspects, reverse=True)
                if row < len(rows) and answer not in indistinct
            ],
            needs_more=added.total < (ENOUGH_PHOTOS if is_weak else FEWEST_PHOTOS),
            indistinct_from=indistinct,
            overlaps=self._overlaps(name),
        )

    @cached_property
    def _counts(self) -> dict[str, Counter[str]]:
        return defaultdict(Counter, {name: each.counts() for name, each in self.answers.items()})

    @cached_property
    def _taken_for(self) -> dict[str, set[str]]:
        """For each class, the others of which some photo was taken for it."""
        found = defaultdict(set)
        for name, counts in list(self._counts.items()):
            for answer in counts.keys() - {name}:
                found[answer].add(name)
        return found

    def _indistinct_from(self, name: str) -> list[str]:
        own, found = self._counts[name], []
        for other in sorted(self._taken_for[name].union(own) - {name}):
            theirs = self._counts[other]
            least = max(INDISTINCT_SHARE * (own.total() + theirs.total()), FEWEST_MISTAKES)
            if own[other] + theirs[name] >= least:
                found.append(other)
        return found

    def _overlaps(self, name: str) -> list[str]:
        if name in self.earlier:
            return []
        losing = [
            other
            for other in sorted(self._taken_for[name] & self.earlier)
            if self._counts[other][name] >= max(TAKEN_SHARE * self._counts[other].total(), 2)
        ]
        return list(dict.fromkeys(losing + self.near.get(name, [])))


def _near_earlier_classes(
    classifier: IncrementalClassifier, earlier: frozenset[str]
) -> dict[str, list[str]]:
    """Return, for each new class that has one, the earlier class whose mean lies near its own."""
    centres, names = classifier.centres, np.array(classifier.names, object)
    is_old = np.array([name in earlier for name in names])
    if not is_old.any():
        return {}
    variance, found = centres.variance, {}
    limit = min(NEAR_MEANS * max(centres.separation, variance), variance)
    for column in np.flatnonzero(~is_old):
        noise = variance / centres.counts[is_old] + variance / centres.counts[column]
        distances = ((centres.means[is_old] - centres.means[column]) ** 2).sum(axis=1) - noise
        if distances.min() < limit:
            found[names[column]] = [names[is_old][distances.argmin()]]
    return found


def review(
    old: IncrementalClassifier,
    new: IncrementalClassifier,
    index: PhotoIndex,
    photos: Samples,
    added: PhotoIndex,
) -> Review:
    """Test the `new` classifier on the `added` photos, and on those that `index` had before."""
    earlier = frozenset(old.names)
    if not len(photos):
        return Review(photos, {}, {}, earlier)
    features = {name: added.features[rows] for name, rows in photos.by_class.items()}
    rivals = new.forget(far_classes(old, features))
    samples, is_testable = {}, ~new.is_trained_on(added.fingerprints)
    for name in rivals.names:
        before = samples_of(old, index, name)
        rows = photos.by_class.get(name, np.empty(0, int))
        samples[name] = ClassSamples(
            np.concatenate([added.features[rows], before.features.reshape(-1, new.feature_dim)]),
            np.concatenate([is_testable[rows], np.asarray(before.is_testable)]),
        )
    try:
        answers = cross_validate(rivals, samples)
    except CannotFitError as error:
        log.info("Cannot estimate the accuracy, as with some photos held out, %s", error)
        answers = {}
    return Review(photos, answers, _near_earlier_classes(rivals, earlier), earlier)


def review_classes(classifier: IncrementalClassifier, index: PhotoIndex) -> list[Added]:
    """Return what `add` would say of each class, had it just learned all that the index has."""
    rows = {name: index.rows(classifier.summary(name).fingerprints) for name in classifier.names}
    rows = {name: own[:MOST_HELD_OUT] for name, own in rows.items()}
    files = [(name, index.file(row) or Path()) for name, own in rows.items() for row in own]
    photos = Samples.of([Sample("", file, name) for name, file in files])
    nothing = classifier.forget(classifier.names)
    taken = index.take(np.concatenate(list(rows.values())))
    findings = review(nothing, classifier, PhotoIndex(), photos, taken)
    sizes = zip(classifier.names, classifier.centres.counts, strict=True)
    return [findings.completed(Added(name, 0, 0, int(size))) for name, size in sizes]
