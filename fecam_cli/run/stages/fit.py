"""The stage `fit`: from the feature store to `stats.h5`, reading only the tasks that are new."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.command_settings import TASKS_WITHOUT_FEATURES
from fecam_cli.data.tasks import seed_matters
from fecam_cli.errors import FecamError, MissingInputError, UsageError, counted, some
from fecam_cli.records import Source
from fecam_cli.run.config import FeatureSource
from fecam_cli.run.context import Context
from fecam_cli.run.files import RunFiles
from fecam_cli.run.protocol import (
    ChosenFormula,
    asked_task_changes,
    calibration_rows,
    choose_formula,
    choose_tasks,
    learn_tasks,
    warn_of_class_sizes,
)
from fecam_cli.run.stages.state import Condition, State, command_line, judged
from fecam_cli.run.writer import Undoable
from fecam_cli.settings import Settings, differences, names_in
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Approach:
    """How the classifier that is asked for can be had from the one that the run has."""

    formula: ChosenFormula
    changes: list[str]  # the changed settings that the stored moments do not serve
    from_scratch: bool  # all moments are taken from the store again
    keeps_added: bool  # the classes from `add` can join moments that are taken from the store
    keeps_network: bool  # the store is of the classifier's network, so counter-examples still hold


def choose_approach(context: Context) -> Approach:
    """Return whether the stored moments still serve, and whether the added classes survive."""
    files, old, store = context.files, context.files.stats, context.files.store
    header = store.header if store else old
    chosen = choose_formula(context.config, old, header is None or header.source.non_negative)
    if old is None:
        return Approach(
            formula=chosen, changes=[], from_scratch=True, keeps_added=False, keeps_network=False
        )

    moments_serve = chosen.formula.can_use(old.space)
    changes = _task_changes(context, old) + ([] if moments_serve else chosen.changes)
    keeps_network = store is not None and _has_same_network(old, store)
    keeps_added = keeps_network and moments_serve
    can_repeat = store is not None and (keeps_added or not old.added) and not chosen.changes
    from_scratch = bool(changes) or files.is_fitted_on_other_features
    return Approach(
        formula=chosen,
        changes=changes,
        from_scratch=from_scratch or (context.rebuild and can_repeat),
        keeps_added=keeps_added,
        keeps_network=keeps_network,
    )


def _has_same_network(old: StatsHeader, store: FeatureStore) -> bool:
    network = old.source.network
    return network is not None and network.is_same_as(store.header.source.network)


def _task_changes(context: Context, old: StatsHeader) -> list[str]:
    """Return, in words, why the tasks that the settings give are not the classifier's."""
    files, changes = context.files, asked_task_changes(context.config, old)
    if changes or files.store is None or files.is_fitted_on_other_features:
        return changes
    try:
        tasks, settings = choose_tasks(context.config, files, files.store, old)
    except FecamError:
        if context.asked.given("protocol"):
            raise
        return []  # a file that gave the tasks is gone, but the header has them
    if tasks == old.tasks + old.pending:
        return []
    changes = differences(
        old.settings, dict.fromkeys(names_in("protocol")) | settings.given("protocol")
    )
    if changes or old.edited:
        return changes
    return ["the order or the files that give the tasks have changed"]


def _source_changes(old: Source, new: Source) -> list[str]:
    """Return, in words, how two sets of features differ in kind, if one is not merely newer."""
    if old.network and new.network and old.dataset == new.dataset:
        then, now = old.network, new.network
        same_place = (then.file, then.preprocessing) == (now.file, now.preprocessing)
        if then.is_same_as(now) or (then.trained_on and same_place):  # the same, or retrained
            return []
    if old.describe() == new.describe():
        return ["the features are of other weights, or of images that were prepared in another way"]
    return [f"the features were {old.describe()}, now others: {new.describe()}"]


def _unfitted_header(context: Context, approach: Approach, store: FeatureStore) -> StatsHeader:
    """Return the header of a classifier on this store whose tasks are all still pending."""
    files, config, old = context.files, context.config, context.files.stats
    tasks, settings = choose_tasks(config, files, store, old)
    header = StatsHeader(
        given=config.tasks.chosen.given(),
        settings=settings.given(),
        formula=approach.formula.formula,
        space=approach.formula.space,
        source=store.header.source,
        features=store.header.identity,
        pending=tasks,
        from_file=[name for name in names_in("protocol") if name in config.from_toml],
        edited=bool(files.forgotten.digests),
        unrecorded=False,
    )
    if old is None:
        return header
    same_data = not set(old.class_names).isdisjoint(store.header.class_names)
    unrecorded = files.forgot_without_record and same_data
    header = replace(
        header,
        settings=settings.over(Settings.recorded(old.settings).only("run")).given(),
        former_names=old.former_names,
        min_confidence=old.min_confidence,
        keeps_index=old.keeps_index,
        network_remembers=old.network_remembers and approach.keeps_network,
        edited=header.edited or unrecorded,
        unrecorded=unrecorded,
    )
    if approach.keeps_added and old.added:
        return replace(
            header,
            space=old.space,
            added=old.added,
            approximate=old.approximate,
            relabelled=old.relabelled,
            edited=True,
        )
    return header


def _goal(context: Context, approach: Approach) -> StatsHeader:
    """Return the header to end with, before any added classes join its tasks."""
    files, last_task = context.files, context.last_task
    if approach.from_scratch:
        assert files.store is not None, "the state has an obstacle otherwise"
        start = _unfitted_header(context, approach, files.store)
    else:
        start = files.require_header()
    tasks = start.tasks + start.pending
    if last_task not in (None, *range(len(tasks))):
        raise UsageError(f"--task is {last_task}, but the tasks run from 0 to {len(tasks) - 1}")
    count = len(tasks) if last_task is None else last_task + 1
    if start.added or not context.rebuild:  # only --force drops tasks, and never added images
        count = max(count, len(start.tasks))
    header = approach.formula.applied_to(start).with_min_confidence(context.flags.min_confidence)
    settings = header.settings | context.asked.given("run" if files.store else "preset")
    return replace(header, tasks=tasks[:count], pending=tasks[count:], settings=settings)


def state(context: Context, accept_other_features: bool = False) -> State:
    """Return the state of the classifier.

    Features of another data set or network need `--force`, unless `accept_other_features`.
    """
    files, old, summary = context.files, context.files.stats, None
    command = command_line("fit", context.flags.only("run", "classifier", "min_confidence"))
    if old:
        summary = old.describe() if files.store else f"{old.describe()}; {old.source.describe()}"
    if old and old.pending and not old.added and context.flags.given("classifier"):
        # Add --task, so that the suggested command does not also fit the pending tasks.
        command += f" --task {len(old.tasks) - 1}"
    start = State(
        output=context.directory.stats,
        command=command,
        summary=summary,
        damage=files.damage.get(context.directory.stats),
    )
    return judged(start, partial(_judge, context, accept_other_features))


def _judge(context: Context, accept_other_features: bool, state: State) -> State:
    files, old, store = context.files, context.files.stats, context.files.store
    approach = choose_approach(context)
    if store is None and (approach.from_scratch or context.flags.features):
        return _lacking_features(context, state, "stale" if old else "missing", approach.changes)
    goal = _goal(context, approach)
    if old is None:
        return state
    if old.features is None and store is None:
        TASKS_WITHOUT_FEATURES.refuse(context.flags)

    changes, notes = approach.changes + approach.formula.changes, []
    if store and files.is_fitted_on_other_features:
        notes.append("the features have changed: fitting anew")
        if old.features and not accept_other_features:
            changes += _source_changes(old.source, store.header.source)
    notes += differences(old.settings, Settings.recorded(goal.settings).given("run"))
    notes += differences(
        {"min_confidence": old.min_confidence}, {"min_confidence": goal.min_confidence}
    )
    condition: Condition = "stale" if changes or notes else "current"
    if len(goal.tasks) > len(old.tasks) and not approach.from_scratch:
        if store is None:
            return _lacking_features(context, state, "unfinished", [])
        condition = "unfinished" if condition == "current" else condition

    dropped = _dropped(files, approach)
    loss = " and ".join(dropped) or None
    if not loss and old.added and approach.formula.formula.rank not in (None, old.space.rank):
        loss = f"some directions of the added {some(old.added)}"
    return replace(
        state,
        condition=condition,
        reasons=list(dict.fromkeys(changes)) or notes,
        needs_force=bool(changes or dropped),
        loss=loss,
    )


def _dropped(files: RunFiles, approach: Approach) -> list[str]:
    """Return, in words, what `add` has taught that this approach cannot keep."""
    dropped = []
    if approach.from_scratch and files.added_classes and not approach.keeps_added:
        dropped.append(f"the added images of {some(files.added_classes)}")
    if approach.from_scratch and not approach.keeps_network and files.counter_example_count:
        dropped.append(counted(files.counter_example_count, "counter-example"))
    return dropped


def _lacking_features(
    context: Context, state: State, condition: Condition, changes: list[str]
) -> State:
    """Return the state where the work needs the feature store, and there is none."""
    obstacle, added = context.files.missing_store(), context.files.added_classes
    need = f"this change needs the features ({'; '.join(changes)})"
    if changes and context.config.feature_source is FeatureSource.NONE:
        remedy = "add all images anew in another --run-dir"
        obstacle = FecamError(f"{need}, and the run has none", remedy)
    elif changes and isinstance(obstacle, MissingInputError):
        obstacle = MissingInputError(f"{need}, and {obstacle.cause}", obstacle.stage)
    return replace(
        state,
        condition=condition,
        reasons=changes,
        needs_force=bool(changes),
        loss=f"the added images of {some(added)}" if changes and added else None,
        obstacle=obstacle,
    )


def _remaining_classifier(context: Context, goal: StatsHeader) -> IncrementalClassifier:
    """Return the run's classifier, cut to the goal's tasks and with its formula."""
    classifier = context.files.require_stats().classifier
    classifier = classifier.until(len(goal.tasks) - 1).with_formula(goal.formula)
    if context.rebuild:
        classifier = replace(classifier, models={})
    classifier.verify()  # its records are copied unread
    return classifier


def _class_sizes(store: FeatureStore | None, goal: StatsHeader) -> Counter[str]:
    """Return how many rows of the store each class of the goal takes."""
    sizes = Counter[str]()
    if store:
        for task in goal.tasks:
            sizes.update({name: len(store.train.samples.rows(task, name)) for name in task.classes})
    return sizes


def _log_choices(context: Context, approach: Approach, goal: StatsHeader) -> None:
    """Say which recipe the features' sign chose, if that is news, and warn of an idle seed."""
    old, recipe = context.files.stats, goal.formula.recipe
    if not approach.formula.given.recipe and not (old and old.formula.recipe == recipe):
        signs = "are never negative" if goal.source.non_negative else "have negative values"
        log.info("Using recipe %s, since the features %s", recipe, signs)
    if context.flags.seed is not None and not seed_matters(Settings.recorded(goal.settings)):
        log.warning("--seed does not change these tasks: add --class-order shuffled")


def build(context: Context, state: State) -> None:
    """Fit the tasks that the classifier lacks, or all of them, and write it."""
    files, approach = context.files, choose_approach(context)
    goal = _goal(context, approach)
    _log_choices(context, approach, goal)
    if approach.from_scratch:
        classifier = goal.empty_classifier()
        with_added = files.require_stats().classifier if approach.keeps_added else classifier
    else:
        classifier = with_added = _remaining_classifier(context, goal)

    sizes, width = _class_sizes(files.store, goal), goal.source.width
    backend = fitting_backend(context.asked.device, sizes.total(), len(goal.class_names), width)
    if new_tasks := goal.tasks[len(classifier.tasks) :]:
        train = files.require_store().train
        classifier = learn_tasks(classifier, train, new_tasks, backend, with_added.taught)
    if approach.from_scratch:
        classifier = classifier.copy_added_from(with_added)
    if approach.from_scratch and approach.keeps_network:
        old = files.require_stats().classifier
        classifier = classifier.with_counter_examples(old.counter_examples)
        classifier = classifier.with_trained_images(old.trained_images)

    undoable = Undoable(f"the fit that dropped {state.loss}") if state.loss else None
    if not undoable and files.stats and files.stats.min_confidence != goal.min_confidence:
        undoable = Undoable("the change of --min-confidence")
    with context.writer.changing(files, undoable) as change:
        if state.damage:  # it may hold added classes, which an expert could still save
            kept = context.directory.earlier_results / "damaged-stats.h5"
            change.link(state.output, kept)
            log.info("Keeping the damaged file as %s", kept)
        tasks = new_tasks or classifier.tasks  # a new task reads only its own features
        samples = calibration_rows(classifier, files.store, tasks) if files.store else None
        header = context.writer.write_classifier(files, goal, classifier, backend, samples=samples)
    log.info("Wrote %s: %s", state.output, header.describe())
    if sizes and not goal.edited:
        warn_of_class_sizes(goal.formula, sizes, width)
