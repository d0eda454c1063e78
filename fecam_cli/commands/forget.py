"""`forget`: remove classes from the classifier, and every trace of them from the run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.data.folders import class_name
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.run.contents import Contents
from fecam_cli.run.editing import class_called
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request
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
from fecam_cli.store.stats import StatsHeader, write_stats
from fecam_cli.store.transaction import Transaction, sole_writer

log = logging.getLogger(__name__)


def _resolve(typed: Sequence[str], header: StatsHeader, held: Contents) -> frozenset[str]:
    """The classes that were meant, less any that are forgotten already."""
    known = [name for task in header.tasks + header.pending for name in task.classes]
    gone = set()
    for text in typed:
        try:
            gone.add(class_called(text, known))
        except FecamError:
            if class_name(text).rstrip("/") not in held.forgotten:
                raise
            log.info("'%s' is forgotten already", text)
    return frozenset(gone)


def _purge_store(change: Transaction, folder: Path, gone: frozenset[str]) -> dict[str, str]:
    """Write a store again without the classes. Returns its new identity under its old one."""

    def rest(split: SplitFile) -> tuple[Samples, Iterator[Features]]:
        samples, rows = split.samples.without(gone)
        return samples, map(split.features, in_blocks(rows))

    if (job := Parts(folder).job()) and not gone.isdisjoint(job.header.class_names):
        change.remove(folder / PARTS)
    if not store_exists(folder):
        return {}
    with FeatureStore(folder) as store:
        if (header := store.header.without(gone)) is not store.header:
            splits = {"train": store.train, "test": store.test, "val": store.val}
            write_store(
                change, folder, header, {k: rest(each) for k, each in splits.items() if each}
            )
        return {store.header.identity: header.identity}


def forget(request: Request, names: Sequence[str]) -> None:
    run = request.run
    with (
        plan_to_write(request, lambda blank: blank.held.require_stats()) as plan,
        ExitStack() as turns,
    ):
        held, stats = plan.held, plan.held.require_stats()
        if not (gone := _resolve(names, stats.header, held)):
            return
        if held.backbone_is_in_history and not gone.issuperset(stats.header.class_names):
            raise FecamError(
                "the classifier's backbone was retrained, and forgetting would empty the history "
                "that has the only copy: first go back with `fecam undo`, or go on with `fecam run`"
            )
        folders = {f.resolve() for f in (run.features, held.folder) if f.exists() and run.owns(f)}
        for folder in folders:
            turns.enter_context(sole_writer(folder))
        removed = [path for path in (*run.all_results, run.history) if path.exists()]
        classifier = stats.classifier.forget(gone)
        header = replace(stats.header.without(gone), unrecorded=held.unrecorded)
        with held.changing() as change:
            for path in removed:
                change.remove(path)
            for folder in folders:
                renamed = _purge_store(change, folder, gone)
                header = replace(
                    header, features=renamed.get(header.features or "", header.features)
                )
            change.stage(run.forgotten).write_bytes(held.forgotten.encode_with(gone))
            if classifier.names:
                backend = fitting_backend(request.settings.device, 0, 0, classifier.feature_dim)
                write_stats(change.stage(run.stats), header, classifier, backend)
            else:
                change.remove(run.stats)

    log.info("Forgot %s: %s left", some(sorted(gone)), counted(len(classifier.names), "class"))
    if not classifier.names:
        log.info("Removed %s, and with it its settings", run.stats)
    for path in removed:
        why = "so no earlier step can be undone" if path == run.history else "made with the class"
        log.info("Removed %s, %s", path, why)
    if not held.owns_store:
        log.warning(
            "the shared feature store %s is not this run's, and is left as it is",
            held.folder.resolve(),
        )
    trained = [held.backbone, held.training, stats.header.source.network]
    if learned := gone & {
        n for each in trained if each and each.trained_on for n in each.trained_on.classes
    }:
        log.warning(
            "the backbone was trained on %s, and keeps the name and what it learned: "
            "only training it again removes that",
            some(sorted(learned)),
        )
