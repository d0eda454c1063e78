"""Forgetting a class: taking it out of every file of the run, under every name that it had."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.classifier.incremental import NO_IMAGES
from fecam_cli.data.folders import images_below
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.embedding import decode
from fecam_cli.records import name_digest
from fecam_cli.run.bundle_readme import without_classes
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.improvement import readapting
from fecam_cli.run.moving import owners_of
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.protocol import calibration_rows
from fecam_cli.run.traces import Traces
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import encode_checkpoint, read_checkpoint
from fecam_cli.store.features import (
    PARTS,
    Features,
    FeatureStore,
    SplitFile,
    in_blocks,
    store_exists,
    write_store,
)
from fecam_cli.store.parts import Parts
from fecam_cli.store.transaction import Transaction, sole_writer

log = logging.getLogger(__name__)


def _purge_store(change: Transaction, folder: Path, names: frozenset[str]) -> dict[str, str]:
    """Write a feature store again without these classes. Returns {old identity: new identity}."""

    def remaining_rows(split: SplitFile) -> tuple[Samples, Iterator[Features]]:
        samples, rows = split.samples.without(names)
        return samples, map(split.features, in_blocks(rows))

    job = Parts(folder).job()
    if job is None or not names.isdisjoint(job.header.class_names):
        change.remove(folder / PARTS)
    if not store_exists(folder):
        return {}
    with FeatureStore(folder) as store:
        header = store.header.without(names)
        if header != store.header:
            splits = {"train": store.train, "test": store.test, "val": store.val}
            rows = {name: remaining_rows(split) for name, split in splits.items() if split}
            write_store(change, folder, header, rows)
        return {store.header.identity: header.identity}


def _purge_checkpoints(change: Transaction, files: RunFiles, names: frozenset[str]) -> None:
    """Take the classes' names, and their rows of the training head, out of the checkpoint.

    An unfinished training on them goes altogether, since it cannot go on without their images.
    """
    if files.training and files.training.hiding(names) != files.training:
        log.warning("giving up the unfinished training, which was learning from those images")
        change.remove(files.directory.training)
    if files.backbone and files.backbone.hiding(names) != files.backbone:
        header, tensors = read_checkpoint(files.directory.backbone)
        if "directions" in tensors:  # (classes, D): each row is close to its class's mean
            directions = tensors["directions"].copy()
            directions[[name in names for name in header.trained_on.classes]] = 0
            tensors = {**tensors, "directions": directions}
        content = encode_checkpoint(header.hiding(names), tensors)
        change.stage(files.directory.backbone).write_bytes(content)


def _purge_readme(change: Transaction, path: Path) -> None:
    """Take the list of classes out of a bundle's README."""
    text = path.read_bytes() if path.is_file() else b""
    if without_classes(text) != text:
        change.stage(path).write_bytes(without_classes(text))


def _purge_classifier(
    context: Context,
    change: Transaction,
    classes: set[str],
    names: frozenset[str],
    store_identities: dict[str, str],
    network_remembers: bool,
) -> None:
    """Write the classifier and its index without `classes`, or remove them if it has no others.

    Its network loses `names`, and `store_identities` has the new identity of each purged store.
    """
    files = context.files
    old = files.stats_file.classifier if files.stats_file else None
    if not (files.stats_file and old and set(old.names) - classes):
        change.remove(files.directory.stats)
        change.remove(files.directory.index)
        return
    gone = [old.summary(name).fingerprints for name in classes.intersection(old.names)]
    trained_images = np.setdiff1d(old.trained_images, np.concatenate([NO_IMAGES, *gone]))
    classifier = replace(old.forget(classes), trained_images=trained_images)
    header = files.stats_file.header.without(frozenset(classes))
    header = replace(
        header,
        source=header.source.hiding(names),
        features=store_identities.get(header.features or "", header.features),
        unrecorded=files.forgot_without_record,
        network_remembers=network_remembers,
    )
    backend = fitting_backend(context.asked.device, 0, 0, classifier.feature_dim)
    samples = None
    if files.store and not files.is_fitted_on_other_features:
        samples = calibration_rows(classifier, files.store, classifier.tasks)
    context.writer.write_classifier(files, header, classifier, backend, samples=samples)


def _uploads_of(context: Context, classes: set[str]) -> list[Path]:
    """Return the folder of each photo of these classes that was given to the page of `teach`."""
    stats, folder = context.files.stats_file, context.directory.uploads
    if not (stats and stats.header.source.network and folder.is_dir()):
        return []
    owners, files = owners_of(stats.classifier), images_below(folder)
    how, lenient = stats.header.source.network.preprocessing, Settings(skip_broken=True)
    found = [each for b in decode(files, how, 64, lenient) for each in b.fingerprints.tolist()]
    doomed = [file for file, each in zip(files, found, strict=True) if owners.get(each) in classes]
    if untaught := sum(each not in owners for each in found):
        log.warning(
            "%s keeps %s in no class, which `fecam teach` can show and delete",
            folder,
            counted(untaught, "uploaded photo"),
        )
    return [file if file.parent == folder else file.parent for file in doomed]


def _warn_of_places_left_alone(traces: Traces) -> None:
    """Name the places that may hold the classes too, but are not the run's own."""
    files, run = traces.files, traces.files.directory
    if files.shares_store:
        log.warning(
            "the shared feature store %s is not this run's, and is left as it is",
            files.store_folder.resolve(),
        )
    for path in (run.features, run.stats, run.index, run.backbone, run.history, *run.all_results):
        if path.exists() and not run.owns(path):
            log.warning("%s links to %s, which is left as it is", path, path.resolve())
    for folder in traces.folders.sorted:
        log.warning("%s has sorted photos, and is left as it is", folder)
    for folder in traces.folders.other_runs:
        log.warning(
            "%s is a bundle or another run, and is left as it is: forget the class there too",
            folder,
        )


def _classes_that_the_network_learned(
    traces: Traces, classes: set[str], erased: set[str]
) -> list[str]:
    """Return those of the classes that the network was trained on, under any name.

    `erased` has the digests of their names.
    """
    files = traces.files
    learned = erased & (traces.trained_on | set(map(name_digest, traces.trained_on)))
    named = {name for name in classes if learned & traces.digests_of({name})}
    if files.stats_file:  # a class's photos may have been in another one at that time
        classifier = files.stats_file.classifier
        for name in classes.intersection(classifier.names):
            if classifier.is_trained_on(classifier.summary(name).fingerprints).any():
                named.add(name)
    return sorted(named or (classes if learned else ()))


def _make_the_network_forget(
    context: Context, encoders: LoadedEncoders, learned: list[str]
) -> None:
    """Adapt the network again if it remembers any forgotten class, or say that it does."""
    with context.reopened() as now:
        if now.files.network_remembers:
            if readapting.can_adapt_again(now):
                readapting.adapt_again_if_possible(now, encoders)
                return
        elif now.files.stats is None and now.files.backbone and now.files.backbone.is_of_photos:
            with now.writer.changing(now.files) as change:  # no class is left that needs it
                change.remove(now.directory.backbone)
            return
    if learned:
        log.warning(
            "the network was trained on %s. The name is gone, but the network keeps what it "
            "learned from those photos: only training it again removes that",
            some(learned),
        )


def forget(context: Context, encoders: LoadedEncoders, typed_names: Sequence[str]) -> Change:
    """Take these classes out of every file of the run, and keep them from coming back."""
    files, run = context.files, context.directory
    for path in (run.stats, run.backbone, run.training):
        if path in files.damage:  # it may hold the classes, and cannot be written again
            raise files.damage[path]
    traces = Traces(files)
    classes = traces.classes_meant(typed_names)
    present = files.stats.class_names if files.stats else []
    left = [name for name in present if name not in classes]
    if not classes:
        if files.network_remembers:  # a stopped call has left that to do
            _make_the_network_forget(context, encoders, [])
        return Change(description=None, classes=left)
    if left and files.backbone_is_in_history:
        raise FecamError(
            "the classifier's network was retrained, and forgetting would empty the history that "
            "has the only copy of the old one",
            "first go back with `fecam undo`, or go on with `fecam run`",
        )
    names_in_files = traces.names_in_files(classes)
    erased_digests = traces.digests_of(classes) | set(map(name_digest, names_in_files))
    # A former name may now belong to another class, whose images in the data set must stay.
    reused_names = set(filter(traces.is_in_use_by_the_dataset, names_in_files - classes))
    record = files.forgotten.erasing(erased_digests)
    record = record.excluding(erased_digests.difference(map(name_digest, reused_names)))
    classifier = files.stats_file.classifier if files.stats_file else None
    lost = {name: -classifier.image_count(name) if classifier else 0 for name in sorted(classes)}
    results = [path for path in run.all_results if path.exists()]
    uploads = _uploads_of(context, classes)
    had_history = run.history.exists()
    learned = _classes_that_the_network_learned(traces, classes, erased_digests)
    remembers = bool(learned) or files.network_remembers

    _warn_of_places_left_alone(traces)
    with ExitStack() as locks:
        for folder in traces.folders.stores:
            locks.enter_context(sole_writer(folder))
        with context.writer.changing(files) as change:
            for path in (*results, *uploads, run.history, run.trials, run.feature_cache):
                change.remove(path)
            store_identities: dict[str, str] = {}
            for folder in traces.folders.stores:
                store_identities |= _purge_store(change, folder, names_in_files - reused_names)
            _purge_checkpoints(change, files, names_in_files)
            _purge_readme(change, run.readme)
            change.stage(run.forgotten).write_bytes(record.encode())
            _purge_classifier(context, change, classes, names_in_files, store_identities, remembers)

    if files.stats and not left:
        log.info("No class is left, so the classifier and its settings are removed")
    for path in results:
        log.info("Removed %s, which was made with the class", path)
    if uploads:
        log.info("Removed its %s in %s", counted(len(uploads), "photo"), run.uploads)
    if had_history:
        log.info("Removed %s, so no earlier step can be undone", run.history)
    _make_the_network_forget(context, encoders, learned)
    return Change(description=f"the forgetting of {some(lost)}", classes=left, gained=lost)
