"""The tasks and the formula that a request means, and a classifier that has learned such tasks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from fecam_cli.classifier.backend import Backend
from fecam_cli.classifier.formula import Formula, Space, resolve
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier, Summary
from fecam_cli.classifier.methods import method_named
from fecam_cli.classifier.moments import Moments, measure, merge_exactly
from fecam_cli.data import leaks
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.data.tasks import plan_tasks
from fecam_cli.errors import FecamError
from fecam_cli.records import Task
from fecam_cli.run.contents import Contents
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings, differences, names_in
from fecam_cli.store.features import FeatureStore, SplitFile, in_blocks
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenFormula:
    given: Settings
    from_file: list[str]
    formula: Formula
    space: Space
    changes: list[str]  # from the old file's formula

    def applied_to(self, header: StatsHeader) -> StatsHeader:
        others = [name for name in header.from_file if name not in names_in("classifier")]
        header = header.with_formula(self.given, self.formula)
        return replace(header, from_file=others + self.from_file)

    def announce(self, old: StatsHeader | None, non_negative: bool) -> None:
        """Say which recipe the sign of the features chose, if that is news."""
        if not self.given.recipe and not (old and old.formula.recipe == self.formula.recipe):
            signs = "are never negative" if non_negative else "have negative values"
            log.info("Using recipe %s, since the features %s", self.formula.recipe, signs)


def choose_formula(
    request: Request, old: StatsHeader | None, non_negative: bool, method: str | None = None
) -> ChosenFormula:
    """The formula that the settings mean. `method` is the default, where it is not `fecam`."""
    if old and old.features is None:
        method = old.formula.method
    given = request.resolve("classifier", earlier=old).over(Settings(method=method))
    formula, space = resolve(given, non_negative)
    reason, ignored = f"the method is {formula.method}", set(method_named(formula.method).ignores)
    request.refuse(
        ignored - {"rank"}, f"{reason}: leave that out, or add --method fecam", zeros=True
    )
    request.refuse(ignored, f"{reason}: leave that out, or add --method fecam-pooled")
    changes = differences(old.formula.settings(), formula.settings()) if old else []
    if old and old.formula.method != formula.method:
        changes = changes[:1]  # the rest follows from it
    return ChosenFormula(given, request.from_file("classifier"), formula, space, changes)


def warn_of_class_sizes(formula: Formula, counts: Mapping[str, int], feature_dim: int) -> None:
    for warning in method_named(formula.method).warnings(formula, counts, feature_dim):
        log.warning("%s", warning)


def plan_as_typed(
    request: Request, train: Samples, settings: Settings
) -> tuple[list[Task], Settings]:
    """`plan_tasks`, which refuses the flags that it has no use for."""
    tasks, resolved = plan_tasks(train, settings)
    ignored = [k for k, v in request.settings.given("tasks").items() if v != getattr(resolved, k)]
    owner = "--scenario domain" if settings.scenario == "domain" else "--shot-lists"
    request.refuse(ignored, f"{owner} decides the tasks: leave that out")
    return tasks, resolved


def named_task_changes(request: Request, old: StatsHeader) -> list[str]:
    """The task settings that are asked for, and are not those of a fitted classifier."""
    asked = request.settings.only("tasks").without("upper_bound").given()
    found = differences(old.settings, {k: v for k, v in asked.items() if v != old.given.get(k)})
    return found if old.features else []


def choose_tasks(
    request: Request, held: Contents, store: FeatureStore, old: StatsHeader | None
) -> tuple[list[Task], Settings]:
    """The tasks on a store, and all settings so far with their defaults filled in."""
    train, network = store.train.samples, store.header.source.network
    recorded = Settings.recorded(held.moved(store.header).settings)
    if not leaks.is_upper_bound(network):
        request.refuse(["upper_bound"], "the backbone was not trained so: give it to `train-base`")
    names = train.by_class.keys() - held.forgotten_among(list(train.by_class))
    if not names:
        raise FecamError("all classes of the features were forgotten: choose another --run-dir")

    tasks = old.tasks + old.pending if old and old.features else []
    planned = {name for task in tasks for name in task.classes}
    forgot = held.forgotten.digests or held.unrecorded
    if old and forgot and names & planned and not named_task_changes(request, old):
        # With a class fewer, the same settings would give another order and another base task.
        tasks = [*tasks, Task(classes=[name for name in train.by_class if name not in planned])]
        resolved = Settings.recorded(old.settings).only("tasks")
    else:
        settings = request.resolve("tasks", earlier=old).over(recorded)
        tasks, resolved = plan_as_typed(request, train, settings)
    gone = (planned | train.by_class.keys()) - names
    tasks = [rest for task in tasks if (rest := task.without(gone)).classes]
    leaks.check_tasks(network, tasks)
    return tasks, resolved.over(recorded)


def learn_tasks(
    classifier: IncrementalClassifier,
    split: SplitFile,
    tasks: Sequence[Task],
    backend: Backend,
    taught: Mapping[str, Summary],
    held_out: Indices | None = None,
) -> IncrementalClassifier:
    """The classifier after these tasks of a store, less what was `taught` or is `held_out`.

    Moments are measured only when they are loaded, a block of rows at a time.
    """
    train = split.samples

    def rows_of(task: Task, name: str) -> Indices:
        rows = train.rows(task, name)
        rows = rows if held_out is None else rows[~np.isin(rows, held_out)]
        if name in taught and train.fingerprints is not None:
            return rows[~np.isin(train.fingerprints[rows], taught[name].fingerprints)]
        return rows

    def moments(name: str, rows: Indices) -> Moments:
        blocks = map(split.features, in_blocks(rows))
        parts = (measure(name, x, classifier.space, backend) for x in blocks)
        return reduce(merge_exactly, parts).truncated(classifier.space.rank)

    def summarize(task: Task, name: str) -> Summary:
        rows = rows_of(task, name)
        images = NO_IMAGES if train.fingerprints is None else train.fingerprints[rows]
        return Summary(partial(moments, name, rows), images)

    tasks = [t.without({name for name in t.classes if not len(rows_of(t, name))}) for t in tasks]
    return classifier.with_tasks([task for task in tasks if task.classes], summarize)
