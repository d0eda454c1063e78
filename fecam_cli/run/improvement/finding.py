"""Finding a classifier's photos again: where they were last seen, or in folders that are given.

A photo is known by the fingerprint of its pixels, so neither its name nor its folder matters.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fecam_cli import progress
from fecam_cli.classifier.incremental import Fingerprints
from fecam_cli.data.catalog import find_images
from fecam_cli.data.samples import Indices, Sample, Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.embedding import decode
from fecam_cli.features.loading import require_network
from fecam_cli.records import Preprocessing
from fecam_cli.run.context import Context
from fecam_cli.run.indexing import all_fingerprints
from fecam_cli.run.networks import reading_settings
from fecam_cli.settings import Settings

READ_TOGETHER = 64
MOST_NAMED = 20  # of the photos that are gone
COUNTER_EXAMPLES = ""  # stands for them among the names of classes, none of which is empty


@dataclass(frozen=True, kw_only=True)
class TaughtPhotos:
    """The photos of a classifier that are at hand, each once, and those that are not."""

    samples: Samples  # with no labels, and with the fingerprints that the classifier knows
    classes: dict[str, Indices]  # the rows of each class
    counter_examples: Indices
    # For each class that lacks some: where each photo was last seen, or None if that is not known.
    missing: dict[str, list[str | None]]
    reading_seconds: float  # that it takes to decode one

    @property
    def fingerprints(self) -> Fingerprints:
        return np.asarray(self.samples.fingerprints)

    @property
    def missing_paths(self) -> list[str]:
        """Where the photos that are gone were last seen, as far as that is known."""
        return sorted(place for own in self.missing.values() for place in own if place)

    def describe_missing(self) -> str:
        """Return how many photos are gone, of which classes, and the paths that they had."""
        count, paths = sum(map(len, self.missing.values())), self.missing_paths
        owners = [name for name in self.missing if name != COUNTER_EXAMPLES]
        of_whom = f"of {some(owners)}" if owners else "among the counter-examples"
        text = f"{counted(count, 'photo')} {of_whom} cannot be found"
        if len(paths) < count:
            text += f" (the run has no path for {count - len(paths):,} of them)"
        places = sorted({str(_highest_missing(Path(path))) for path in paths})
        return f"{text}. It looked for {some(places, MOST_NAMED)}" if paths else text

    def labelled(self, is_wanted: np.ndarray) -> Samples:
        """Return the wanted ones of the classes' photos, with their labels."""
        rows = [own[is_wanted[own]] for own in self.classes.values()]
        labels = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
        chosen = self.samples.take(np.concatenate(rows))
        return replace(chosen, labels=labels, class_names=list(self.classes))


def _highest_missing(path: Path) -> Path:
    """Return the highest folder of a path that is gone, or else the path."""
    return next((each for each in reversed(path.parents) if not os.path.lexists(each)), path)


def _images_in(files: Iterable[Path], settings: Settings) -> list[Sample]:
    """Return the images in these files, of which some may be gone, or damaged archives."""
    found = []
    for file in files:
        with suppress(FecamError, OSError):  # its photos are then named as missing
            found += find_images([file], settings)
    return found


def _matching(
    candidates: Sequence[Sample], wanted: set[int], how: Preprocessing, settings: Settings
) -> dict[int, Sample]:
    """Return the first candidate that has each wanted fingerprint. Broken ones are passed over."""
    found: dict[int, Sample] = {}
    remaining = iter(candidates)
    lenient = replace(settings, skip_broken=True)
    with progress.track("Finding the photos", len(candidates), "images") as advance:
        for batch in decode([each.image for each in candidates], how, READ_TOGETHER, lenient):
            for fingerprint, sample in zip(batch.fingerprints.tolist(), remaining, strict=False):
                if fingerprint in wanted:
                    found.setdefault(fingerprint, sample)
            advance(len(batch.faults))
    return found


def find_photos(context: Context, folders: Sequence[Path]) -> TaughtPhotos:
    """Return all of the classifier's photos that its index or these folders lead to."""
    stats = context.files.require_stats()
    classifier, settings = stats.classifier, reading_settings(context, stats.header)
    how = require_network(stats.header.source.network).preprocessing
    elsewhere = find_images(folders, settings) if folders else []
    last_seen = context.files.index.last_seen()
    files = sorted(set(filter(None, last_seen.values())))
    wanted, found = set(all_fingerprints(classifier).tolist()), dict[int, Sample]()
    began, read = time.monotonic(), 0
    for candidates in (_images_in(files, settings), elsewhere):
        if candidates and len(found) < len(wanted):
            found |= _matching(candidates, wanted.difference(found), how, settings)
            read += len(candidates)

    row_of = {fingerprint: row for row, fingerprint in enumerate(found)}
    owners = {name: classifier.summary(name).fingerprints for name in classifier.names}
    owners[COUNTER_EXAMPLES] = classifier.counter_examples.fingerprints
    rows, missing = {}, {}
    for name, fingerprints in owners.items():
        own = np.unique(fingerprints).tolist()
        rows[name] = np.array(sorted(row_of[each] for each in own if each in row_of), np.int64)
        places = [last_seen.get(each) for each in own if each not in row_of]
        if places:
            missing[name] = [str(place) if place else None for place in places]
    samples = Samples.of(list(found.values()))
    return TaughtPhotos(
        samples=replace(samples, fingerprints=np.array(list(found), np.uint64)),
        counter_examples=rows.pop(COUNTER_EXAMPLES),
        classes=rows,
        missing=missing,
        reading_seconds=(time.monotonic() - began) / max(read, 1),
    )
