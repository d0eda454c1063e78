"""`forget`: remove classes from the classifier, and every trace of them from the run."""

import difflib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.data.folders import class_name
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.records import Source, Task, digest
from fecam_cli.stages.inputs import open_stats
from fecam_cli.stages.request import Request
from fecam_cli.stages.statistics import fitting_backend, write_statistics
from fecam_cli.store.features import (
    Features,
    FeatureStore,
    Samples,
    SplitFile,
    settle,
    store_exists,
    write_store,
)
from fecam_cli.store.files import remove, sole_writer
from fecam_cli.store.parts import Parts
from fecam_cli.store.stats import StatsFile, StatsHeader

log = logging.getLogger(__name__)


def _task_without(task: Task, gone: Collection[str]) -> Task:
    return replace(
        task,
        classes=[name for name in task.classes if name not in gone],
        shots={name: ids for name, ids in task.shots.items() if name not in gone},
    )


def _source_without(source: Source, gone: Collection[str]) -> Source:
    network = source.network
    if network is None or network.trained_on is None:
        return source
    return replace(
        source, network=replace(network, trained_on=_task_without(network.trained_on, gone))
    )


def _purged_identity(identity: str) -> str:
    return digest(identity, "less some classes")


def _purge_store(folder: Path, gone: Collection[str]) -> str | None:
    """Returns the identity of the store that is left."""
    parts = Parts(folder)
    if (plan := parts.plan()) and not set(plan.header.class_names).isdisjoint(gone):
        parts.discard()
        log.info("Removed the unfinished extraction in %s, which had the class", folder)
    settle(folder)
    if not store_exists(folder):
        return None
    with FeatureStore(folder) as store:
        header = store.header
        kept = np.array([name not in gone for name in header.class_names])
        if kept.all():
            return header.identity

        def rest(split: SplitFile) -> tuple[Samples, Iterator[Features]]:
            rows = np.flatnonzero(kept[split.labels])
            samples = split.samples().take(rows)
            return replace(samples, labels=kept.cumsum()[samples.labels] - 1), split.blocks(rows)

        splits = {"train": rest(store.train), "test": rest(store.test)}
        sizes = {name: len(samples.labels) for name, (samples, _) in splits.items()}
        header = replace(
            header,
            identity=_purged_identity(header.identity),
            class_names=[name for name in header.class_names if name not in gone],
            skipped=[each for each in header.skipped if each.label not in gone],
            source=replace(_source_without(header.source, gone), sizes=sizes),
        )
        write_store(folder, header, splits)
    log.info("Removed the features of the class from %s", folder)
    return header.identity


def _purge_stats(
    request: Request, old: StatsFile, gone: Collection[str], store: str | None
) -> None:
    path, header = request.run.stats, old.about
    if header.features and store == _purged_identity(header.features):
        header = replace(header, features=store)
    tasks = [_task_without(task, gone) for task in header.tasks]
    pending = [_task_without(task, gone) for task in header.pending]
    survivors = [index for index, task in enumerate(tasks) if task.classes]
    if not survivors:
        remove(path)
        log.info("Removed %s, which has no class left, and with it its settings", path)
        return
    header = replace(
        header,
        tasks=[tasks[index] for index in survivors],
        pending=[task for task in pending if task.classes],
        added={name: mark for name, mark in header.added.items() if name not in gone},
        source=_source_without(header.source, gone),
        edited=True,
    )
    backend = fitting_backend(request.settings, 0, 0, header.source.width)
    write_statistics(path, header, backend, old=old, old_tasks=survivors)
    log.info("Wrote %s: %s left", path, counted(len(header.class_names), "class"))


def _resolve(typed: Sequence[str], header: StatsHeader) -> set[str]:
    """The classes that were meant, in any spelling of their accents, or as completed folders."""
    known = [name for task in header.tasks + header.pending for name in task.classes]
    spellings = {class_name(name): name for name in known} | {name: name for name in known}
    gone = set()
    for text in typed:
        found = spellings.get(text) or spellings.get(class_name(text).rstrip("/"))
        if found is None:
            close = difflib.get_close_matches(text, set(known))
            hint = f"did you mean {some(close)}?" if close else f"it has {some(header.class_names)}"
            raise FecamError(f"the classifier has no class '{text}': {hint}")
        gone.add(found)
    return gone


def forget(request: Request, names: Sequence[str]) -> None:
    run = request.run
    open_stats(run).close()
    own_store = run.features.resolve().is_relative_to(run.root.resolve())  # not a link to another
    with sole_writer(run.root), open_stats(run) as old:
        header, store = old.about, None
        gone = _resolve(names, header)
        old.verify()
        # The statistics go last: after a kill they still have the class, so a rerun finishes.
        for path in run.reports:
            if path.exists():
                remove(path)
                log.info("Removed %s, which was made with the class", path)
        if own_store and run.features.exists():
            with sole_writer(run.features):
                store = _purge_store(run.features, gone)
        _purge_stats(request, old, gone, store)

    if not (shared := request.features(header).resolve()).is_relative_to(run.root.resolve()):
        log.warning("the shared feature store %s is not this run's, and is left as it is", shared)
    network = header.source.network
    if (
        network
        and network.trained_on
        and (learned := gone.intersection(network.trained_on.classes))
    ):
        log.warning(
            "the backbone %s was trained on %s, and keeps the name and what it learned: "
            "only `fecam train-base --force` without those images removes that",
            network.file,
            some(sorted(learned)),
        )
