"""Stage 3: features to statistics, reading only the features of the tasks that are new."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace

from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.records import Source, Task
from fecam_cli.settings import Settings
from fecam_cli.stages.inputs import open_store, stored_listing
from fecam_cli.stages.measuring import measure_shares, shares
from fecam_cli.stages.planning import (
    Chosen,
    choose_formula,
    plan,
    task_changes,
    warn_of_small_classes,
)
from fecam_cli.stages.request import Request
from fecam_cli.stages.statistics import fitting_backend, write_statistics
from fecam_cli.store.features import FeatureStore, store_exists
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import StatsFile, StatsHeader, read_stats_header

log = logging.getLogger(__name__)


def _unfitted(
    request: Request, store: FeatureStore, old: StatsHeader | None, chosen: Chosen
) -> StatsHeader:
    tasks, settings = plan(request, store, old)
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
    for _, name, rows in shares(stored_listing(store.train), tasks):
        sizes[name] += len(rows)
    return sizes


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
    path = request.run.stats
    wanted = shares(stored_listing(store.train), goal.tasks, len(start.tasks)) if store else []
    rows = sum(len(share.rows) for share in wanted)
    backend = fitting_backend(request.settings, rows, len(goal.class_names), goal.source.width)
    fresh = measure_shares(store.train, wanted, goal.space, backend) if store else ()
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
        if (goal.identity, goal.settings) == (start.identity, start.settings) and not request.redo:
            log.info("%s is current: %s", path, start.describe())
            return
        if len(goal.tasks) > len(start.tasks):
            store = store or open_store(folder)  # raises, and names the command that makes it
        _advance(request, start, goal, store)
        if store and not goal.edited:
            warn_of_small_classes(goal.formula, _sizes(store, goal.tasks), goal.source.width)
