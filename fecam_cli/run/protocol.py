"""From settings to a classifier's formula and tasks, and from those to a fitted classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from fecam_cli.classifier import formula as formulas
from fecam_cli.classifier.backend import Backend
from fecam_cli.classifier.calibrating import classes_to_hold_out
from fecam_cli.classifier.formula import Formula, Space
from fecam_cli.classifier.held_out import ClassSamples
from fecam_cli.classifier.incremental import NO_IMAGES, IncrementalClassifier, Summary
from fecam_cli.classifier.method import method_named
from fecam_cli.classifier.moments import Moments, measure, merge_exactly
from fecam_cli.command_settings import NOT_AN_UPPER_BOUND, NoEffect
from fecam_cli.data import leaks
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.data.tasks import plan_tasks
from fecam_cli.errors import FecamError
from fecam_cli.records import Task
from fecam_cli.run.config import Config
from fecam_cli.run.files import RunFiles
from fecam_cli.settings import Settings, differences, names_in
from fecam_cli.store.features import FeatureStore, SplitFile, in_blocks
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

CALIBRATION_ROWS, MOST_OF_A_CLASS = 1500, 100


@dataclass(frozen=True)
class ChosenFormula:
    """The formula that the settings mean, and how it stands to the run's classifier."""

    given: Settings  # the user's choices
    from_toml: list[str]  # the names of those that fecam.toml gives
    formula: Formula
    space: Space  # in which new moments are to be taken
    changes: list[str]  # from the classifier's formula, in words

    def applied_to(self, header: StatsHeader) -> StatsHeader:
        """Return the header with this formula and these choices."""
        others = [name for name in header.from_file if name not in names_in("classifier")]
        header = header.with_formula(self.given, self.formula)
        return replace(header, from_file=others + self.from_toml)


def choose_formula(
    config: Config, old: StatsHeader | None, non_negative: bool, default_method: str | None = None
) -> ChosenFormula:
    """Return the formula for features that are `non_negative` or not. It refuses idle flags."""
    given = config.classifier.values.over(Settings(method=default_method))
    formula, space = formulas.resolve(given, non_negative)
    ignored, reason = set(method_named(formula.method).ignores), f"the method is {formula.method}"
    remedy = "leave that out, or add --method fecam"
    NoEffect(ignored - {"rank"}, reason, remedy, even_if_off=True).refuse(config.flags)
    NoEffect(ignored & {"rank"}, reason, f"{remedy}-pooled").refuse(config.flags)

    changes = differences(old.formula.settings(), formula.settings()) if old else []
    if old and old.formula.method != formula.method:
        changes = changes[:1]  # the rest follows from it
    from_toml = [name for name in names_in("classifier") if name in config.from_toml]
    return ChosenFormula(given, from_toml, formula, space, changes)


def warn_of_class_sizes(formula: Formula, counts: Mapping[str, int], feature_dim: int) -> None:
    """Log what the method has to say against classes of these sizes."""
    for warning in method_named(formula.method).warnings(formula, counts, feature_dim):
        log.warning("%s", warning)


def split_into_tasks(
    config: Config, train: Samples, settings: Settings
) -> tuple[list[Task], Settings]:
    """Return the tasks, and their settings with the defaults. It refuses overruled flags."""
    tasks, used = plan_tasks(train, settings)
    asked = config.asked.given("protocol")
    overruled = [name for name, value in asked.items() if value != getattr(used, name)]
    decider = "--scenario domain" if settings.scenario == "domain" else "--shot-lists"
    NoEffect(overruled, f"{decider} decides the tasks").refuse(config.flags)
    return tasks, used


def asked_task_changes(config: Config, old: StatsHeader) -> list[str]:
    """Return, in words, the task settings that are asked for and that the classifier lacks."""
    if old.features is None:
        return []
    asked = config.asked.only("protocol").without("upper_bound").given()
    new = {name: value for name, value in asked.items() if value != old.given.get(name)}
    return differences(old.settings, new)


def choose_tasks(
    config: Config, files: RunFiles, store: FeatureStore, old: StatsHeader | None
) -> tuple[list[Task], Settings]:
    """Return the tasks on a store, and all settings so far with their defaults filled in."""
    train, network = store.train.samples, store.header.source.network
    if not leaks.is_upper_bound(network):
        NOT_AN_UPPER_BOUND.refuse(config.flags)
    names = train.by_class.keys() - files.excluded_among(list(train.by_class))
    if not names:
        raise FecamError("all classes of the features were forgotten", "choose another --run-dir")

    old_tasks = old.tasks + old.pending if old and old.features else []
    planned = {name for task in old_tasks for name in task.classes}
    has_forgotten = files.forgotten.digests or files.forgot_without_record
    if old and has_forgotten and names & planned and not asked_task_changes(config, old):
        # With a class fewer, the same settings would give another order and another base task.
        unplanned = [name for name in train.by_class if name not in planned]
        tasks, used = [*old_tasks, Task(classes=unplanned)], Settings.recorded(old.settings)
    else:
        tasks, used = split_into_tasks(config, train, config.tasks.values)
    excluded = (planned | train.by_class.keys()) - names
    tasks = _not_empty([task.without(excluded) for task in tasks])
    leaks.check_tasks(network, tasks)
    return tasks, used.only("protocol").over(config.tasks.values)


def _not_empty(tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if task.classes]


def calibration_rows(
    classifier: IncrementalClassifier, store: FeatureStore, tasks: Sequence[Task]
) -> dict[str, ClassSamples]:
    """Return some of the rows that a classifier has learned in these tasks, for its confidence.

    They are of classes that the network was not trained on, as the others would flatter it.
    """
    train, network = store.train, store.header.source.network
    trained_on = network.trained_on.classes if network and network.trained_on else []
    tasks_by_class: dict[str, list[Task]] = {}
    for task in tasks:
        for name in task.classes:
            tasks_by_class.setdefault(name, []).append(task)
    names = classes_to_hold_out(set(tasks_by_class).difference(classifier.taught, trained_on))
    samples = {}
    for name in names:
        rows = np.unique(
            np.concatenate([train.samples.rows(t, name) for t in tasks_by_class[name]])
        )
        count = min(len(rows), CALIBRATION_ROWS // len(names), MOST_OF_A_CLASS)
        spread = rows[np.arange(count) * len(rows) // max(count, 1)]
        samples[name] = ClassSamples(train.features(spread))
    return samples


def learn_tasks(
    classifier: IncrementalClassifier,
    split: SplitFile,
    tasks: Sequence[Task],
    backend: Backend,
    added: Mapping[str, Summary],
    held_out: Indices | None = None,
) -> IncrementalClassifier:
    """Return the classifier after these tasks of a store.

    It leaves out the `held_out` rows, and the images that a class has from `add` already. Moments
    are measured only when they are loaded, a block of rows at a time.
    """
    train = split.samples

    def rows_of(task: Task, name: str) -> Indices:
        rows = train.rows(task, name)
        if held_out is not None:
            rows = rows[~np.isin(rows, held_out)]
        if name in added and train.fingerprints is not None:
            rows = rows[~np.isin(train.fingerprints[rows], added[name].fingerprints)]
        return rows

    def moments(name: str, rows: Indices) -> Moments:
        blocks = map(split.features, in_blocks(rows))
        parts = (measure(name, block, classifier.space, backend) for block in blocks)
        return reduce(merge_exactly, parts).truncated(classifier.space.rank)

    def summarize(task: Task, name: str) -> Summary:
        rows = rows_of(task, name)
        images = NO_IMAGES if train.fingerprints is None else train.fingerprints[rows]
        return Summary(partial(moments, name, rows), images)

    def without_empty_classes(task: Task) -> Task:
        return task.without({name for name in task.classes if not len(rows_of(task, name))})

    return classifier.with_tasks(_not_empty(list(map(without_empty_classes, tasks))), summarize)
