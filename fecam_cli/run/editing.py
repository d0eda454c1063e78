"""Mending a classifier: `remove`, `relabel` and `rename`, each a step for `undo`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fecam_cli.classifier.incremental import (
    Fingerprints,
    IncrementalClassifier,
)
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.loading import require_network
from fecam_cli.records import digest, name_digest
from fecam_cli.run.changes import Change
from fecam_cli.run.class_names import class_to_teach, existing_class, warn_of_lookalikes
from fecam_cli.run.context import Context
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.images import paths_among, refuse_idle_columns, samples_of_class
from fecam_cli.run.indexing import all_fingerprints, classes_having, index_of, made_exact
from fecam_cli.run.joining import joinable_from_index, joined, overlapping
from fecam_cli.run.moving import Moves, moved, without_photos
from fecam_cli.run.networks import LoadedEncoders, reading_settings
from fecam_cli.run.small_changes import with_least_work
from fecam_cli.run.writer import Undoable
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


def _read(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any], label: str
) -> tuple[Samples, PhotoIndex]:
    """Return these images as the classifier's network sees them."""
    refuse_idle_columns(context.own_flags, paths_among(images))
    header = context.files.require_stats().header
    encoder = encoders.exact(context, header.source.network)
    samples = samples_of_class(images, label, reading_settings(context, header))
    found, features = Embedder.of(context, encoder).samples(samples)
    return found, index_of(found, features)


def _noting_emptied(
    header: StatsHeader, new: IncrementalClassifier, changed: Collection[str]
) -> StatsHeader:
    """Return the header with an entry for each `changed` class that has lost all its photos."""
    for name in changed:
        if name not in new.appearances:
            log.info("'%s' has no image left, so it goes", name)
            header = replace(header, former_names={name: []} | header.former_names)
    return header


def _warn_of_rounding(header: StatsHeader, changed: Collection[str]) -> None:
    """Say so if these classes have lost photos whose features were not quite the learned ones."""
    precision = require_network(header.source.network).precision
    if changed and precision.endswith("16"):
        log.warning(
            "the result is approximate, as the network runs in %s, which rounds a little "
            "differently each time",
            precision,
        )


def remove(context: Context, encoders: LoadedEncoders, images: Sequence[Any], label: str) -> Change:
    """Unlearn these images of one class. A class goes with its last image."""
    stats = context.files.require_stats()
    network, old = require_network(stats.header.source.network), stats.classifier
    name = existing_class(label, old.names)
    found, photos = _read(context, encoders, images, name)
    _refuse_foreign_images(old, name, found, photos.fingerprints)
    if len(old.names) == 1 and photos.has_all(np.unique(old.summary(name).fingerprints)):
        raise FecamError("those are all the images of the only class", "use `fecam forget`")
    new, exact = made_exact(without_photos(old, name, photos), context.files.index, [name])
    header = _noting_emptied(stats.header, new, [name])
    inexact = [name] if name in new.appearances and not exact else []
    warn_if_inexact(header, inexact, any(map(old.is_truncated, inexact)))
    _warn_of_rounding(header, inexact)
    if network.trained_on and name in network.trained_on.classes:
        log.info("The network keeps what it may have learned from those images")
    count = old.image_count(name) - new.image_count(name)
    description = f"the removing of {counted(count, 'image')} from '{name}'"
    return save_edit(context, header, new, description, [name], exact)


def remove_class(context: Context, label: str) -> Change:
    """Unlearn all of a class's images, which need not be at hand."""
    stats = context.files.require_stats()
    name = existing_class(label, stats.classifier.names)
    new = stats.classifier.forget([name])
    if not new.names:
        raise FecamError("that is the only class", "use `fecam forget`")
    header = _noting_emptied(stats.header, new, [name])
    return save_edit(context, header, new, f"the removing of '{name}'", [name])


def remove_counter_examples(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any]
) -> Change:
    """Unlearn these counter-examples."""
    stats = context.files.require_stats()
    old = stats.classifier
    found, photos = _read(context, encoders, images, "none")
    is_foreign = ~np.isin(photos.fingerprints, old.counter_examples.fingerprints)
    if is_foreign.any():
        paths = some(found.ids_of(np.flatnonzero(is_foreign)))
        raise FecamError(
            f"{paths} is not among the counter-examples, so nothing was removed", "leave that out"
        )
    new = old.without_counter_examples(photos.fingerprints)
    count = len(old.counter_examples) - len(new.counter_examples)
    description = f"the removing of {counted(count, 'counter-example')}"
    return save_edit(context, stats.header, new, description, [])


def relabel(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any], label: str
) -> Change:
    """Move these taught images to one class, new or known, from whichever classes have them."""
    old = context.files.require_stats().classifier
    name = class_to_teach(label, old.names)
    found, photos = _read(context, encoders, images, name)
    is_foreign = ~np.isin(photos.fingerprints, all_fingerprints(old))
    if is_foreign.any():
        raise FecamError(
            f"no class has {some(found.ids_of(np.flatnonzero(is_foreign)))}, so nothing was moved",
            "leave that out, or teach it with `fecam add`",
        )
    moves = moved(old, context.files.index, photos, {name: photos.fingerprints})
    count = moves.counts.get(name, 0)
    if count:
        log.info("No file is moved. A later `fecam add` of their folders leaves them in '%s'", name)
    return save_moves(context, moves, f"the moving of {counted(count, 'image')} to '{name}'")


def save_moves(context: Context, moves: Moves, description: str) -> Change:
    """Write the classifier that these moves have made, unless no photo has moved."""
    stats = context.files.require_stats()
    old, new, exact = stats.classifier, moves.classifier, moves.exact
    if not moves.counts:
        return Change(description=None, classes=old.names)
    header = _noting_emptied(stats.header, new, moves.changed)
    lasting = [
        name for name in moves.changed if name in old.appearances and name in new.appearances
    ]
    inexact = [name for name in lasting if name not in exact]
    warn_if_inexact(header, inexact, any(map(old.is_truncated, inexact)))
    _warn_of_rounding(header, inexact)
    header = replace(header, relabelled=sorted({*header.relabelled, *moves.relabelled.tolist()}))
    return save_edit(context, header, new, description, moves.changed, exact, moves.index)


def _refuse_foreign_images(
    classifier: IncrementalClassifier, name: str, images: Samples, fingerprints: Fingerprints
) -> None:
    """Raise an error if the class lacks any of these images, and say which classes have them."""
    is_foreign = ~np.isin(fingerprints, classifier.summary(name).fingerprints)
    if not is_foreign.any():
        return
    owners = classes_having(classifier, fingerprints[is_foreign])
    paths = images.ids_of(np.flatnonzero(is_foreign))
    raise FecamError(
        f"'{name}' does not have {some(paths)}, so nothing was removed",
        f"look in {some(owners)}" if owners else "leave out what it never had, or has lost",
    )


def rename(context: Context, typed_old: str, typed_new: str) -> Change:
    """Give a class another name. With `force`, merge it into a class that has that name."""
    stats = context.files.require_stats()
    header, classifier = stats.header, stats.classifier
    if header.source.label_type != "str":
        raise FecamError("this classifier's labels are numbers, which cannot be renamed")
    old = existing_class(typed_old, classifier.names)
    new = class_to_teach(typed_new, [name for name in classifier.names if name != old])
    if new == old:
        return Change(description=None, classes=classifier.names)

    is_approximate, exact = old in header.approximate, dict[str, Fingerprints]()
    if new not in classifier.appearances:
        description = f"the renaming of '{old}' to '{new}'"
        renamed = classifier.replace_class(old, new, classifier.summary(old))
    elif context.force:
        description = f"the merging of '{old}' into '{new}'"
        rest, moving = classifier.forget([old]), {new: classifier.summary(old)}
        exact = joinable_from_index(rest, context.files.index, moving)
        if not exact:
            is_truncated = classifier.is_truncated(old) or classifier.is_truncated(new)
            warn_if_inexact(header, [new], is_truncated)
            is_approximate = is_approximate or bool(overlapping(rest, moving))
        renamed = joined(rest, moving, context.files.index, exact)
    else:
        raise FecamError(
            f"there is a class '{new}' already", f"add --force to merge '{old}' into it"
        )

    former_names = dict(header.former_names)
    inherited = [name_digest(old), *former_names.pop(old, ())]
    header = with_former_names(replace(header, former_names=former_names), {new: inherited})
    if is_approximate:
        header = replace(header, approximate=[*header.approximate, new])
    return save_edit(context, header, renamed, description, [old, new], exact)


def with_former_names(header: StatsHeader, more: Mapping[str, list[str]]) -> StatsHeader:
    """Return the header with `more` digests among the former names of each class."""
    former_names = dict(header.former_names)
    for name, name_digests in more.items():
        former_names[name] = sorted({*former_names.get(name, ()), *name_digests})
    return replace(header, former_names=former_names)


def warn_if_inexact(header: StatsHeader, changed: Collection[str], is_truncated: bool) -> None:
    """Say why changing these classes will not give the classifier of one clean `add`, if so."""
    reasons = []
    if is_truncated:
        reasons.append(f"--rank {header.space.rank} keeps only a part of how their photos differ")
    if not set(changed).isdisjoint(header.approximate):
        reasons.append("an earlier merge had shared images (forget and add them to mend that)")
    if header.formula.merge != "exact":
        reasons.append("--merge halves does not weigh their images equally")
    if changed and reasons:
        log.warning("the result for %s is approximate, as %s", some(changed), " and ".join(reasons))
    if header.formula.method == "fecam-common":
        log.warning("fecam-common depends on the steps in which classes came, and keeps those")


def _leaving_the_dataset(
    old: IncrementalClassifier, new: IncrementalClassifier, changed: Collection[str]
) -> frozenset[str]:
    """Return the classes that had images of the run's data set, and now count as wholly added."""
    fitted = [name for name in changed if name in old.appearances and not old.is_all_taught(name)]
    return frozenset(
        name for name in fitted if name not in new.appearances or new.is_all_taught(name)
    )


def save_edit(
    context: Context,
    header: StatsHeader,
    new: IncrementalClassifier,
    description: str,
    changed: Collection[str],
    exact: Collection[str] = (),
    index: PhotoIndex | None = None,
) -> Change:
    """Write the classifier in which these classes have `changed`, as a step for `undo`.

    The `exact` ones were measured anew from their photos. `index` replaces the run's.

    A class that has lost or renamed images of the run's data set leaves that data set, so that no
    later `fit` brings them back.
    """
    files, writer = context.files, context.writer
    old = files.require_stats().classifier
    leaving = _leaving_the_dataset(old, new, changed) if header.features else frozenset()
    added = {name: mark for name, mark in header.added.items() if name in new.taught}
    for name in changed:
        if name in new.taught:
            fingerprints = new.taught[name].fingerprints.tolist()
            added[name] = digest(header.added.get(name), description, fingerprints)
    pending = [task.without(leaving) for task in header.pending]
    header = replace(
        header,
        added=added,
        pending=[task for task in pending if task.classes],
        approximate=sorted(set(header.approximate).intersection(new.names).difference(exact)),
        edited=True,
        unrecorded=files.forgot_without_record,
    )
    forgotten = files.forgotten.excluding(map(name_digest, leaving)) if leaving else None
    undoable = Undoable(description, [context.directory.forgotten] if forgotten else [])
    with writer.changing(files, undoable) as change:
        writer.write_classifier(files, header, with_least_work(files, new), index=index)
        if forgotten:
            change.stage(context.directory.forgotten).write_bytes(forgotten.encode())

    images = {name: new.summary(name).fingerprints.tolist() for name in new.names}
    warn_of_lookalikes(images, changed)
    if leaving:
        log.warning(
            "from now on the run takes no images of %s from its data set, not even test images, "
            "so that this change lasts",
            some(sorted(leaving)),
        )
    gained = {name: new.image_count(name) - old.image_count(name) for name in changed}
    return Change(description=description, classes=new.names, gained=gained)
