"""The tasks and the classifier that the settings ask for, and how they differ from the fitted."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fecam_cli.data.protocol import plan_tasks
from fecam_cli.errors import FecamError, some
from fecam_cli.methods.formula import Formula, Space, resolve
from fecam_cli.records import Task
from fecam_cli.settings import Settings
from fecam_cli.stages import leaks
from fecam_cli.stages.inputs import stored_listing
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

UNEQUAL = 5  # the ratio of class sizes from which small classes start to lose


def plan(
    request: Request, store: FeatureStore, earlier: StatsHeader | None
) -> tuple[list[Task], Settings]:
    """The tasks, and all settings so far with their defaults filled in."""
    recorded = Settings.recorded(store.header.settings)
    settings = request.chosen("tasks", earlier=earlier).over(recorded)
    tasks, resolved = plan_tasks(stored_listing(store.train), settings)
    leaks.check_tasks(store.header.source.network, tasks)
    return tasks, resolved.over(recorded)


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


@dataclass(frozen=True)
class Chosen:
    given: Settings
    formula: Formula
    space: Space
    changes: list[str]  # from the old file's formula


def choose_formula(
    request: Request, old: StatsHeader | None, non_negative: bool, method: str = "fecam"
) -> Chosen:
    """The classifier's settings act together, so they are kept as a whole or taken as typed."""
    given = request.settings.only("classifier")
    if old:
        kept = request.kept("classifier", earlier=old)
        same = resolve(given.over(kept), non_negative)[0] == old.formula
        if not given.given() or (same and not request.redo):
            given = kept
    given = given.over(Settings(method=method)) if method != "fecam" else given
    formula, space = resolve(given, non_negative)
    if not given.recipe and not (old and old.formula.recipe == formula.recipe):
        signs = "are never negative" if non_negative else "have negative values"
        log.info("Using recipe %s, since the features %s", formula.recipe, signs)
    changes = differences(old.formula.settings(), formula.settings()) if old else []
    if old and old.formula.method != formula.method:
        changes = changes[:1]  # the rest follows from it
    return Chosen(given, formula, space, changes)


def warn_of_small_classes(formula: Formula, counts: Mapping[str, int], width: int) -> None:
    if formula.method not in ("fecam", "fecam-diagonal") or not counts:
        return
    if lone := [name for name, count in counts.items() if count == 1]:
        log.warning(
            "%s: one sample gives no covariance, so the distance is Euclidean. "
            "--method fecam-pooled suits such classes better",
            some(lone),
        )
    largest = max(counts.values())
    starved = [
        name
        for name, count in counts.items()
        if UNEQUAL * count <= largest and 4 * count * formula.gamma1 < width
    ]
    if starved and formula.method == "fecam":
        log.warning(
            "class sizes run from %d to %d, and with --gamma1 %g the large classes will take the "
            "test samples of the small ones (%s). Use --method fecam-pooled, or --gamma1 100",
            min(counts.values()),
            largest,
            formula.gamma1,
            some(starved, 3),
        )
