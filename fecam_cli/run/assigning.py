"""`assign`: giving photos their classes, whatever they had before, as one step for `undo`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fecam_cli.classifier.incremental import Fingerprints
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.run.adding import add_samples
from fecam_cli.run.changes import Change
from fecam_cli.run.class_names import class_to_teach
from fecam_cli.run.context import Context
from fecam_cli.run.editing import save_moves
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.images import unlabelled_samples
from fecam_cli.run.indexing import index_of
from fecam_cli.run.moving import Outside, Target, moved
from fecam_cli.run.networks import LoadedEncoders, reading_settings
from fecam_cli.run.photo_network import check_photo_levels, encoder_to_learn_with, heap_embedder
from fecam_cli.store.photo_index import PhotoIndex


def describe(counts: Mapping[Target, int]) -> str:
    """Return the step that gives so many photos to each target, as `undo` names it."""
    classes = {name: count for name, count in counts.items() if isinstance(name, str)}
    parts = []
    if classes:
        photos = counted(sum(classes.values()), "photo")
        parts.append(f"the teaching of {photos} as {some(classes)}")
    if Outside.NO_CLASS in counts:
        parts.append(f"the marking of {counted(counts[Outside.NO_CLASS], 'photo')} as of no class")
    if Outside.UNTAUGHT in counts:
        parts.append(f"the removing of {counted(counts[Outside.UNTAUGHT], 'photo')}")
    return ", and ".join(parts)


def assign(
    context: Context, encoders: LoadedEncoders, images: Mapping[Target, Sequence[Any]]
) -> Change:
    """Give each target its images, be they new or taught."""
    files = context.files
    names = files.stats.class_names if files.stats else []
    settings = reading_settings(context, files.stats)
    by_target: dict[Target, list[Sample]] = {}
    for typed, own in images.items():
        if own:
            target = typed if isinstance(typed, Outside) else class_to_teach(typed, names)
            by_target.setdefault(target, []).extend(unlabelled_samples(own, settings, False))
    if not by_target:
        return Change(description=None, classes=names)
    targets = list(by_target)
    rows = [s._replace(label=str(k)) for k, own in enumerate(by_target.values()) for s in own]
    samples = Samples.of(rows)

    if files.has_stats_file:
        check_photo_levels(context, samples.images_of())
        embedder = Embedder.of(context, encoder_to_learn_with(context, encoders))
        photos, wishes = _read(embedder, samples, targets)
        moves = moved(files.require_stats().classifier, files.index, photos, wishes)
        return save_moves(context, moves, describe(moves.counts))

    classes = [each for each in targets if isinstance(each, str)]
    if classes != targets:
        raise FecamError("the run has no class yet", "first give some photos a class")
    _, wishes = _read(heap_embedder(context, encoders, samples), samples, targets)
    description = describe({target: len(own) for target, own in wishes.items()})
    named = replace(samples, class_names=classes)
    return replace(add_samples(context, encoders, named, description=description), added=[])


def _read(
    embedder: Embedder, samples: Samples, targets: Sequence[Target]
) -> tuple[PhotoIndex, dict[Target, Fingerprints]]:
    """Return the photos, and those of each target. A sample's label is its target's position."""
    found, features = embedder.samples(samples)
    photos = index_of(found, features)
    wishes = {targets[int(k)]: np.unique(photos.fingerprints[r]) for k, r in found.by_class.items()}
    given, times = np.unique(np.concatenate(list(wishes.values())), return_counts=True)
    if times.max() > 1:
        twice = found.ids_of(np.flatnonzero(np.isin(photos.fingerprints, given[times > 1])))
        raise UsageError(f"{some(twice)} would go to two places", "give each photo once")
    return photos, wishes
