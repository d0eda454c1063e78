"""Stage 3: features to statistics, reading only the features of the tasks that are new."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import reduce

from fecam_cli import progress
from fecam_cli.data.protocol import Indices, Listing, plan_tasks
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.methods.backend import Backend, in_groups
from fecam_cli.methods.formula import Space
from fecam_cli.methods.moments import measure, merge_exactly
from fecam_cli.records import Source, Task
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
from fecam_cli.store.stats import NO_IMAGES, StatsFile, StatsHeader, read_stats_header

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
            done.append(
                Measured(task, name, moments, NO_IMAGES if prints is None else prints[rows])
            )
        return done

    rows_each = min(BLOCK_ROWS, max((len(rows) for *_, rows in wanted), default=1))
    size = max(1, backend.group_size(width) * width // max(width, rows_each))
    with progress.track("Measuring", len(wanted), "classes") as advance:
        for group in backend.map(work, in_groups(wanted, size), width):
            advance(len(group))
            yield from group


def plan(
    request: Request, store: FeatureStore, earlier: StatsHeader | None
) -> tuple[list[Task], Settings]:
    """The tasks, and all settings so far with their defaults filled in."""
    recorded = Settings.recorded(store.header.settings)
    settings = request.chosen("tasks", earlier=earlier).over(recorded)
    tasks, resolved = plan_tasks(stored_listing(store.train), settings)
    leaks.check_tasks(store.header.source.network, tasks)
    return tasks, resolved.over(recorded)


def _unfitted(
    request: Request, store: FeatureStore, old: StatsHeader | None, chosen: Chosen
) -> StatsHeader:
    tasks, settings = plan(request, store, old)
    warn_of_small_classes(chosen.formula, _sizes(store, tasks), store.header.source.width)
    return StatsHeader(
        given=request.chosen("tasks", earlier=old).given(),
        settings=settings.over(Settings.recorded(old.settings if old else {}).only("run")).given(),
        formula=chosen.formula,
        space=chosen.space,
        source=store.header.source,
        features=store.header.identity,
        tasks=[],
        pending=tasks,
    )


def _sizes(store: FeatureStore, tasks: Sequence[Task]) -> Counter[str]:
    sizes = Counter[str]()
    for _, name, rows in rows_by_class(stored_listing(store.train), tasks):
        sizes[name] += len(rows)
    return sizes


def task_changes(request: Request, old: StatsHeader, store: FeatureStore | None) -> list[str]:
    """How the tasks that the settings now give differ from those that were planned."""
    asked = replace(request.settings, upper_bound=None).given("tasks")  # that is the backbone's
    found = differences(old.settings, {k: v for k, v in asked.items() if v != old.given.get(k)})
    if found or store is None or old.edited or old.features != store.header.identity:
        return found
    try:
        tasks, settings = plan(request, store, old)
    except FecamError:
        if asked:
            raise
        return []  # a file that gave the tasks is gone, but the header has them
    if tasks == old.tasks + old.pending:
        return []
    now = dict.fromkeys(Settings.recorded(old.settings).given("tasks")) | settings.given("tasks")
    return differences(old.settings, now) or ["the files that give the tasks have changed"]


def _source_changes(then: Source, now: Source) -> list[str]:
    """Features that are not merely newer, but different in kind."""
    a, b = then.network, now.network
    retrained = a and b and a.trained_on and (a.file, a.preprocessing) == (b.file, b.preprocessing)
    if a and then.dataset == now.dataset and (a == b or retrained):
        return []
    return [f"the features were {then.describe()}, now others: {now.describe()}"]


def _starting_point(
    request: Request, old: StatsHeader, store: FeatureStore | None, chosen: Chosen
) -> StatsHeader:
    """The old header where its moments still serve, else one with no task fitted."""
    changes = task_changes(request, old, store)
    stale = store is not None and store.header.identity != old.features
    if store and stale and not request.in_pipeline:
        changes += _source_changes(old.source, store.header.source)
    if not chosen.formula.can_use(old.space):
        changes += chosen.changes
    repeat = store is not None and request.redo and not (chosen.changes or old.edited)
    if not (changes or stale or repeat):
        request.allow_changes(request.run.stats, chosen.changes)
        return old
    if store is None:
        raise FecamError(
            f"this change needs the features ({'; '.join(changes)}), and there are none in "
            f"{request.features(old)}: make them with `fecam extract` or `fecam import`"
        )
    if old.added:
        changes.append(f"the images added to {some(old.added)} would be lost")
    request.allow_changes(request.run.stats, list(dict.fromkeys(changes + chosen.changes)))
    if stale and not changes:
        log.info("The features have changed: fitting anew")
    return _unfitted(request, store, old, chosen)


def _up_to(request: Request, start: StatsHeader, chosen: Chosen, until: int | None) -> StatsHeader:
    """The header that the file should end with."""
    tasks = start.tasks + start.pending
    if until is not None and until >= len(tasks):
        raise UsageError(f"--task is {until}, but the tasks run from 0 to {len(tasks) - 1}")
    count = len(tasks) if until is None else until + 1
    if not request.redo or start.added:  # only --force drops tasks, and never added images
        count = max(count, len(start.tasks))
    return replace(
        start.with_formula(chosen.given, chosen.formula),
        tasks=tasks[:count],
        pending=tasks[count:],
        from_file=request.from_file,
    ).with_settings(request.settings.only("run"))


def _advance(
    request: Request, start: StatsHeader, goal: StatsHeader, store: FeatureStore | None
) -> None:
    path, wanted = request.run.stats, Wanted()
    if store:
        wanted = rows_by_class(stored_listing(store.train), goal.tasks, len(start.tasks))
    rows = sum(len(each) for *_, each in wanted)
    backend = fitting_backend(request.settings, rows, len(goal.class_names), goal.source.width)
    fresh = measure_rows(store.train, wanted, goal.space, backend) if store else ()
    with StatsFile(path) if start.tasks else nullcontext() as old:
        if old:
            old.verify()
        write_statistics(path, goal, backend, fresh, old)
    log.info("Wrote %s: %s", path, goal.describe())


def fit(request: Request, until: int | None = None) -> None:
    """Bring `stats.h5` up to task `until`, or to the last."""
    path = request.run.stats
    if not request.run.root.exists():  # fail before making a run directory that holds nothing
        open_store(request.features()).close()
    with sole_writer(request.run.root), ExitStack() as files:
        old = request.existing(path, read_stats_header)
        folder = request.features(old)
        if old and not store_exists(folder):  # the moments alone may do
            store = None
            chosen = choose_formula(request, old, old.source.non_negative)
            start = _starting_point(request, old, store, chosen)
        else:
            store = files.enter_context(open_store(folder))
            chosen = choose_formula(request, old, store.header.source.non_negative)
            start = (
                _starting_point(request, old, store, chosen)
                if old
                else _unfitted(request, store, None, chosen)
            )
        goal = _up_to(request, start, chosen, until)
        same = (goal.tasks, goal.formula, goal.settings) == (
            start.tasks,
            start.formula,
            start.settings,
        )
        if same and not request.redo:
            log.info("%s is current: %s", path, start.describe())
            return
        if len(goal.tasks) > len(start.tasks):
            store = store or open_store(folder)  # raises, and names the command that makes it
        _advance(request, start, goal, store)
