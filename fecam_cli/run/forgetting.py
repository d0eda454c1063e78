"""Forgetting a class: taking it out of every file of the run, under every name that it had."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, some
from fecam_cli.records import hidden_name
from fecam_cli.run.changes import Change
from fecam_cli.run.class_names import existing_class, find_class, tidy_name
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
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
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.parts import Parts
from fecam_cli.store.stats import StatsFile
from fecam_cli.store.transaction import Transaction, sole_writer

log = logging.getLogger(__name__)


def _own_stores(files: RunFiles) -> set[Path]:
    """Return the folders of the feature stores that lie inside the run directory."""
    folders = (files.directory.features, files.store_folder)
    return {each.resolve() for each in folders if each.exists() and files.directory.owns(each)}


def _names_in_stores(files: RunFiles) -> set[str]:
    """Return the classes in the run's own feature stores, finished or not."""
    names: set[str] = set()
    for folder in _own_stores(files):
        job = Parts(folder).job()
        if job:
            names.update(job.header.class_names)
        if store_exists(folder):
            with FeatureStore(folder) as store:
                names.update(store.header.class_names)
    return names


def _names_trained_on(files: RunFiles) -> set[str]:
    """Return the classes that the run's networks were trained on. Forgotten ones are digests."""
    checkpoints = [each for each in (files.backbone, files.training) if each]
    networks = [each.base for each in checkpoints]
    networks.append(files.stats.source.network if files.stats else None)
    tasks = [each.trained_on for each in checkpoints]
    tasks += [each.trained_on for each in networks if each and each.trained_on]
    return {name for task in tasks for name in task.classes}


def _names_in_history(files: RunFiles) -> set[str]:
    """Return the classes that `undo` or `redo` could bring back."""
    names: set[str] = set()
    for stack in (files.history.done, files.history.undone):
        for copy in stack.copies_of(files.directory.stats):
            with suppress(DamagedFileError), StatsFile(copy) as stats:
                names.update(stats.header.planned_names)
    return names


def _classes_meant(typed_names: Sequence[str], files: RunFiles) -> set[str]:
    """Return the classes that the user names, less those of which nothing is left already."""
    present = files.stats.planned_names if files.stats else []
    former_names = files.stats.former_names if files.stats else {}
    traces = {*former_names, *_names_in_stores(files), *_names_trained_on(files)}
    traces |= _names_in_history(files)
    meant = set()
    for typed in typed_names:
        name = find_class(typed, present)
        if name is None:
            hidden = hidden_name(tidy_name(typed))
            heirs = [each for each in present if hidden in former_names.get(each, ())]
            if heirs:
                raise FecamError(
                    f"the photos of '{typed}' now belong to the class '{heirs[0]}'",
                    f"forget '{heirs[0]}', or first take back the renaming with `fecam undo`",
                )
            name = find_class(typed, traces)
        if name is None and files.forgotten.excludes(tidy_name(typed)):
            log.info("'%s' is forgotten already", typed)
        else:
            meant.add(name or existing_class(typed, files.require_stats().header.planned_names))
    return meant


def _all_names_of(classes: set[str], files: RunFiles) -> set[str]:
    """Return the `hidden_name` of each name that these classes have, or have had."""
    former_names = files.stats.former_names if files.stats else {}
    earlier = {hidden for name in classes for hidden in former_names.get(name, ())}
    return earlier | set(map(hidden_name, classes))


def _names_to_erase(classes: set[str], files: RunFiles) -> frozenset[str]:
    """Return the names under which the feature stores and the networks hold these classes.

    A run may have no record of a renaming. So any name goes too that was once a class of the
    run, and that leads to none of its classes now.
    """
    present = set(files.stats.planned_names if files.stats else ())
    doomed, accounted_for = _all_names_of(classes, files), _all_names_of(present, files)
    adapted_on_photos = files.backbone and files.backbone.is_of_photos
    trained_on = _names_trained_on(files)
    names = set(classes)
    for name in _names_in_stores(files) | trained_on:
        was_a_class = files.forgotten.excludes(name) or (adapted_on_photos and name in trained_on)
        is_hidden = name in files.forgotten.digests
        is_orphan = was_a_class and not is_hidden and hidden_name(name) not in accounted_for
        if is_orphan or hidden_name(name) in doomed:
            names.add(name)
    return frozenset(names)


def _is_in_use_by_the_dataset(name: str, files: RunFiles) -> bool:
    """Return whether the classifier has a class of this name, which a data set may add to."""
    is_present = files.stats is not None and name in files.stats.planned_names
    return is_present and not files.forgotten.excludes(name)


def _purge_store(change: Transaction, folder: Path, names: frozenset[str]) -> dict[str, str]:
    """Write a feature store again without these classes. Returns {old identity: new identity}."""

    def remaining_rows(split: SplitFile) -> tuple[Samples, Iterator[Features]]:
        samples, rows = split.samples.without(names)
        return samples, map(split.features, in_blocks(rows))

    job = Parts(folder).job()
    if job and not names.isdisjoint(job.header.class_names):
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


def _purge_classifier(
    context: Context,
    change: Transaction,
    classes: set[str],
    names: frozenset[str],
    store_identities: dict[str, str],
) -> None:
    """Write the classifier without `classes`, or remove it if it has no others.

    Its network loses `names`, and `store_identities` has the new identity of each purged store.
    """
    files = context.files
    if files.stats_file is None:
        return
    classifier = files.stats_file.classifier.forget(classes)
    if not classifier.names:
        change.remove(files.directory.stats)
        return
    header = files.stats_file.header.without(frozenset(classes))
    header = replace(
        header,
        source=header.source.hiding(names),
        features=store_identities.get(header.features or "", header.features),
        unrecorded=files.forgot_without_record,
    )
    backend = fitting_backend(context.asked.device, 0, 0, classifier.feature_dim)
    context.writer.write_classifier(files, header, classifier, backend)


def _warn_of_what_remains(files: RunFiles, classes: set[str], erased: set[str]) -> None:
    """Say what `forget` cannot reach. `erased` has the hidden names of all that it took out."""
    if not files.owns_store:
        log.warning(
            "the shared feature store %s is not this run's, and is left as it is",
            files.store_folder.resolve(),
        )
    trained_on = _names_trained_on(files)
    learned = erased & (trained_on | set(map(hidden_name, trained_on)))
    if learned:
        named = [name for name in sorted(classes) if learned & _all_names_of({name}, files)]
        log.warning(
            "the network was trained on %s. The name is gone, but the network keeps what it "
            "learned from those photos: only training it again removes that",
            some(named or sorted(classes)),
        )


def forget(context: Context, typed_names: Sequence[str]) -> Change:
    """Take these classes out of every file of the run, and keep them from coming back."""
    files, run = context.files, context.directory
    for path in (run.stats, run.backbone, run.training):
        if path in files.damage:  # it may hold the classes, and cannot be written again
            raise files.damage[path]
    classes = _classes_meant(typed_names, files)
    present = files.stats.class_names if files.stats else []
    left = [name for name in present if name not in classes]
    if not classes:
        return Change(description=None, classes=left)
    if left and files.backbone_is_in_history:
        raise FecamError(
            "the classifier's network was retrained, and forgetting would empty the history that "
            "has the only copy of the old one",
            "first go back with `fecam undo`, or go on with `fecam run`",
        )
    names = _names_to_erase(classes, files)
    erased = _all_names_of(classes, files) | set(map(hidden_name, names))
    # A former name may now belong to another class, whose images in the data set must stay.
    spared = {name for name in names - classes if _is_in_use_by_the_dataset(name, files)}
    forgotten = files.forgotten.excluding(erased.difference(map(hidden_name, spared)))
    classifier = files.stats_file.classifier if files.stats_file else None
    lost = {name: -classifier.image_count(name) if classifier else 0 for name in sorted(classes)}
    results = [path for path in run.all_results if path.exists()]
    had_history = run.history.exists()

    with ExitStack() as locks:
        for folder in _own_stores(files):
            locks.enter_context(sole_writer(folder))
        with context.writer.changing(files) as change:
            for path in (*results, run.history):
                change.remove(path)
            store_identities: dict[str, str] = {}
            for folder in _own_stores(files):
                store_identities |= _purge_store(change, folder, names - spared)
            _purge_checkpoints(change, files, names)
            _purge_classifier(context, change, classes, names, store_identities)
            change.stage(run.forgotten).write_bytes(forgotten.erasing(erased).encode())

    if files.stats and not left:
        log.info("Removed %s, and with it its settings", run.stats)
    for path in results:
        log.info("Removed %s, which was made with the class", path)
    if had_history:
        log.info("Removed %s, so no earlier step can be undone", run.history)
    _warn_of_what_remains(files, classes, erased)
    return Change(description=f"the forgetting of {some(lost)}", classes=left, gained=lost)
