"""Stage 3: features to statistics, reading only the features of the tasks that are new."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any

from fecam_cli import progress
from fecam_cli.data.protocol import Indices, Listing, plan_tasks
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.methods.backend import Backend, in_groups
from fecam_cli.methods.formula import Space
from fecam_cli.methods.moments import measure, merge_exactly
from fecam_cli.records import Task
from fecam_cli.settings import Settings
from fecam_cli.stages import leaks
from fecam_cli.stages.inputs import open_store, stored_listing
from fecam_cli.stages.request import Request, differences
from fecam_cli.stages.statistics import (
    Chosen,
    Measured,
    choose_formula,
    fitting_backend,
    warn_of_small_classes,
    write_statistics,
)
from fecam_cli.store.features import BLOCK_ROWS, FeatureStore, SplitFile, store_exists
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import StatsFile, StatsHeader, read_stats_header

log = logging.getLogger(__name__)

Wanted = list[tuple[int, str, Indices]]  # task, class and rows


def rows_by_class(train: Listing, tasks: Sequence[Task], first: int = 0) -> Wanted:
    wanted = [
        (index, name, train.rows(task, name))
        for index, task in enumerate(tasks[first:], start=first)
        for name in task.classes
    ]
    if empty := [name for _, name, rows in wanted if not len(rows)]:
        raise FecamError(f"the features lack {some(empty)}: plan anew with `fecam fit --force`")
    return wanted


def measure_rows(
    split: SplitFile, wanted: Wanted, space: Space, backend: Backend
) -> Iterator[Measured]:
    """Each class's moments, in bounded memory however many rows a class has."""
    width, prints = split.about.source.width, split.column("fingerprints")

    def work(group: Wanted) -> list[Measured]:
        heads = [(name, split.features(rows[:BLOCK_ROWS])) for _, name, rows in group]
        done = []
        for (task, name, rows), head in zip(group, measure(heads, space, backend), strict=True):
            rest = (
                measure([(name, x)], space, backend)[0] for x in split.blocks(rows[BLOCK_ROWS:])
            )
            moments = reduce(merge_exactly, rest, head)
            done.append(Measured(task, name, moments, None if prints is None else prints[rows]))
        return done

    rows_each = min(BLOCK_ROWS, max((len(rows) for *_, rows in wanted), default=1))
    size = max(1, backend.group_size(width) * width // max(width, rows_each))
    with progress.track("Measuring", len(wanted), "classes") as advance:
        for group in backend.map(work, in_groups(wanted, size), width):
            advance(len(group))
            yield from group


def plan(
    request: Request, store: FeatureStore, earlier: dict[str, Any] | None
) -> tuple[Settings, list[Task], Settings]:
    """The task settings that the user chose, the tasks, and all resolved settings so far."""
    given = request.chosen("tasks", earlier=earlier)
    recorded = Settings.recorded(store.header.settings)
    tasks, resolved = plan_tasks(stored_listing(store.train), given.over(recorded))
    leaks.check_tasks(store.header.source.network, tasks)
    return given, tasks, resolved.over(recorded)


def _planned(
    request: Request, store: FeatureStore, old: StatsHeader | None, chosen: Chosen
) -> StatsHeader:
    """The header of a file that has yet to fit any task."""
    given, tasks, settings = plan(request, store, old and old.given)
    return StatsHeader(
        given=given.given(),
        settings=settings.given(),
        formula=chosen.formula,
        space=chosen.space,
        source=store.header.source,
        features=store.header.identity,
        tasks=[],
        pending=tasks,
    )


def task_changes(request: Request, old: StatsHeader) -> list[str]:
    asked = request.settings.given("tasks")
    asked.pop("upper_bound", None)  # it belongs to the backbone
    return differences(old.settings, {k: v for k, v in asked.items() if v != old.given.get(k)})


def _reasons_to_restart(
    request: Request, old: StatsHeader, store: FeatureStore | None, chosen: Chosen
) -> tuple[list[str], bool]:
    """The changes that stored moments cannot follow, and whether the features have changed."""
    changes = task_changes(request, old)
    if not chosen.formula.can_use(old.space):
        changes += chosen.changes
    if store is None:
        return changes, False
    stale = old.features != store.header.identity
    if stale and not request.in_pipeline:
        then, now = old.source, store.header.source
        if then.network is None or (then.dataset, then.network) != (now.dataset, now.network):
            changes.append(
                f"the features were {then.describe()}, now other ones of {now.describe()}"
            )
    from_files = request.settings.shot_lists or request.settings.class_order
    if from_files and not (changes or stale or old.edited):
        if plan(request, store, old.given)[1] != old.tasks + old.pending:
            changes.append("the files that give the tasks have changed")
    return changes, stale


def _fit(request: Request, until: int | None, files: ExitStack) -> StatsHeader:
    path = request.run.stats
    old = request.existing(path, read_stats_header)
    folder = request.features(old and old.settings)
    store = files.enter_context(open_store(folder)) if not old or store_exists(folder) else None
    source = store.header.source if store else old and old.source
    assert source is not None
    chosen = choose_formula(request, old, source.non_negative)

    restart = old is None
    if old:
        changes, stale = _reasons_to_restart(request, old, store, chosen)
        repeat = request.redo and not chosen.changes and store is not None and not old.edited
        restart = bool(changes) or stale or repeat
        if restart and store is None:
            raise FecamError(
                f"this change needs the features ({'; '.join(changes)}), and there are none in "
                f"{folder}: make them with `fecam extract` or `fecam import`"
            )
        if restart and old.added:
            changes.append(f"the images added to {some(old.added)} would be lost")
        request.allow_changes(path, list(dict.fromkeys(changes + chosen.changes)))
        if stale and not changes:
            log.info("The features have changed: fitting anew")
    header = _planned(request, store, old, chosen) if restart and store else old
    assert header is not None

    tasks, had = header.tasks + header.pending, len(header.tasks)
    if until is not None and until >= len(tasks):
        raise UsageError(f"--task is {until}, but the tasks run from 0 to {len(tasks) - 1}")
    count = len(tasks) if until is None else until + 1
    if count <= had and not (chosen.changes or request.redo):
        log.info("%s is current: it holds tasks 0 to %d", path, had - 1)
        return header
    if count < had and header.added:
        raise FecamError(f"{path} holds added images: remove their classes with `fecam forget`")

    notes = Settings(preset=request.settings.preset, features=request.settings.features).given()
    header = replace(header, settings=header.settings | notes)
    header = replace(
        header.with_formula(chosen.given, chosen.formula),
        tasks=tasks[:count],
        pending=tasks[count:],
    )
    wanted: Wanted = []
    if count > had:
        store = store or files.enter_context(open_store(folder))
        train = stored_listing(store.train)
        wanted = rows_by_class(train, header.tasks, had)
    rows = sum(len(each) for *_, each in wanted)
    backend = fitting_backend(request.settings, rows, len(header.class_names), source.width)
    fresh = measure_rows(store.train, wanted, header.space, backend) if store else ()
    kept = None if restart else files.enter_context(StatsFile(path))
    write_statistics(path, header, backend, fresh, kept)

    if store and not header.edited:
        counts = Counter[str]()
        for _, name, each in rows_by_class(stored_listing(store.train), header.tasks):
            counts[name] += len(each)
        warn_of_small_classes(header.formula, counts, source.width)
    log.info(
        "Wrote %s: tasks 0 to %d of 0 to %d, %s, by %s (%s)",
        *(path, count - 1, len(tasks) - 1, counted(len(header.class_names), "class")),
        *(header.formula.method, header.formula.describe()),
    )
    return header


def fit(request: Request, until: int | None = None) -> StatsHeader:
    """Bring `stats.h5` up to task `until`, or to the last."""
    if not request.run.root.exists():  # fail before making a run directory that holds nothing
        open_store(request.features()).close()
    with sole_writer(request.run.root), ExitStack() as files:
        return _fit(request, until, files)
