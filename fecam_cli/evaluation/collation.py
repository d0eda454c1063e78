"""From the results of many runs to the rows of one table."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fecam_cli.data.builtin import builtin_name
from fecam_cli.errors import some
from fecam_cli.evaluation.metrics import over_seeds
from fecam_cli.report.comparisons import protocols_of
from fecam_cli.report.results import Result
from fecam_cli.settings import NEUTRAL, show

log = logging.getLogger(__name__)

# Any other setting tells experiments apart. Runs that differ in a place are joined, with a note.
INCIDENTAL = re.compile(
    r"seed|split_seed|device|features|preset|skip_broken|amp|draft|(num_)?workers"
)
PLACES = re.compile(r"dataset|config|notes|(exp|ckpt|run)_name|wandb.*|.*(path|dir)")
OTHER_NAMES = {"cifar224": "cifar100", "imagenetr": "imagenet-r"}  # as other tools call them
LONGEST_MARK = 40  # characters that may be added to a label


def _grouped(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    """Return the results in groups of equal `key`, in the order in which they come."""
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def _dataset_name(result: Result) -> str:
    """Return the name of a result's data set as fecam spells it."""
    name = result.dataset.removeprefix("seq-")
    return OTHER_NAMES.get(name) or builtin_name(name) or name


def _class_counts(result: Result) -> tuple[int, ...]:
    """Return the number of classes seen after each task; zeros where a log does not say."""
    return tuple(step.classes for step in result.steps)


def _test_set(result: Result) -> Hashable:
    """Return the class names and the test size, which tell apart data sets of one name.

    Logs and unfinished runs do not have them, and give None.
    """
    run = result.runs[0]
    names = frozenset(name for task in run.tasks for name in task)
    return (names, run.steps[-1].test_samples) if names and not run.pending_tasks else None


def _backbone(result: Result) -> str:
    """Return the backbone's name, with a digest for imported features, which have none."""
    imported = result.backbone == "imported"
    return f"imported ({result.identity.get('features', '')[:6]})" if imported else result.backbone


def _telling_settings(result: Result, with_places: bool = False) -> dict[str, str]:
    """Return the settings that tell a run from other experiments, as text.

    Those of its training are read from its command line, as nothing else records them.
    """
    training = " ".join(line for line in result.commands if line.startswith("fecam train-base"))
    flags = dict(re.findall(r"--(\S+) ?((?!--)\S*)", training))
    values = {key.replace("-", "_"): value for key, value in flags.items()} | result.settings
    return {
        key: show(value)
        for key, value in values.items()
        if value != NEUTRAL.get(key, ())
        and not INCIDENTAL.fullmatch(key)
        and (with_places or not PLACES.fullmatch(key))
    }


def _differing_keys(settings: Sequence[dict[str, str]]) -> list[str]:
    """Return the names of the settings that are not the same in all of these."""
    keys = sorted({key for each in settings for key in each})
    return [key for key in keys if len({each.get(key) for each in settings}) > 1]


def _with_pending_tasks(run: Result, others: Sequence[Result]) -> Result:
    """Return the run with its count of unreached tasks, guessed from longer runs if unknown."""
    if run.pending_tasks is not None:
        return run
    counts = _class_counts(run)
    longest = max(
        len(other.steps)
        for other in others
        if other.dataset == run.dataset
        and _class_counts(other)[: len(counts)] == counts
        and (all(counts) or _telling_settings(other) == _telling_settings(run))
    )
    return replace(run, pending_tasks=longest - len(counts))


def _join_seeds(runs: Sequence[Result]) -> Iterator[Result]:
    """Yield one row over the last run of each seed, then one for each earlier run of a seed."""
    copies = _grouped(runs, lambda run: (run.seed, *(step.accuracy for step in run.steps)))
    distinct = [same[-1] for same in copies]
    by_seed = _grouped(distinct, lambda run: id(run) if run.seed is None else run.seed)
    latest = [same[-1] for same in by_seed]
    label = runs[0].label
    if keys := _differing_keys([_telling_settings(run, with_places=True) for run in latest]):
        log.warning("'%s' is a mean over runs that differ in %s", label, some(keys))
    yield over_seeds(latest) if len(latest) > 1 else latest[0]
    for earlier in (run for same in by_seed for run in same[:-1]):
        log.warning("'%s' has seed %s twice: the earlier one has its own row", label, earlier.seed)
        yield earlier


def _with_distinct_labels(rows: Sequence[Result]) -> list[Result]:
    """Add to the shared label of these rows the first short thing in which they all differ."""
    if len(rows) == 1:
        return list(rows)
    settings = list(map(_telling_settings, rows))
    keys = _differing_keys(settings)
    candidates = [
        [row.dataset for row in rows],
        [row.backbone for row in rows],
        [
            ", ".join(f"{key} {Path(each.get(key, 'unset')).name}" for key in keys)
            for each in settings
        ],
        [f"code {row.identity.get('code', '')[:4]}" for row in rows],
        [Path(row.sources[0]).name for row in rows],
        [row.sources[0] for row in rows],
        [f"run {number}" for number in range(1, len(rows) + 1)],
    ]
    distinct = (marks for marks in candidates if len(set(marks)) == len(rows))
    marks = next(marks for marks in distinct if max(map(len, marks)) <= LONGEST_MARK)
    if not keys and len({row.identity.get("code") for row in rows}) > 1:
        log.warning(
            "the runs of '%s' are of several versions of its code, so they stay apart: `fecam "
            "compare` with all their seeds brings them up to date",
            rows[0].label,
        )
    if keys:
        log.info(
            "The runs of '%s' differ in %s, so they stay apart: giving them one LABEL= joins them",
            rows[0].label,
            some(keys),
        )
    return [replace(r, label=f"{r.label}, {mark}") for r, mark in zip(rows, marks, strict=True)]


def _warn_if_different(
    what: str, rows: Iterable[Result], value: Callable[[Result], Hashable]
) -> bool:
    """Warn if the rows that have a `value` differ in it, and return whether they do."""

    def side(group: list[Result]) -> str:
        labels = some((row.label for row in group), 3)
        shared = value(group[0])
        return f"{labels} ({shared})" if isinstance(shared, str) else labels

    groups = _grouped(filter(value, rows), value)
    if len(groups) > 1:
        log.warning("the rows differ in their %s: %s", what, " against ".join(map(side, groups)))
    return len(groups) > 1


def _warn_of_differences(rows: Sequence[Result]) -> None:
    """Warn of all that makes the rows of a table unfit to be compared."""
    if not _warn_if_different("data set", rows, lambda row: row.dataset):
        _warn_if_different("data set, though it has one name", rows, _test_set)
    counted = [row for row in rows if all(_class_counts(row))]
    aspects: list[tuple[Iterable[Result], Callable[[Result], Hashable]]] = [
        (rows, lambda row: f"{len(row.steps) + (row.pending_tasks or 0)} tasks"),
        (counted, lambda row: f"{row.steps[0].classes} base classes"),
        ((row for row in counted if not row.pending_tasks), _class_counts),
        (rows, lambda row: f"{row.settings.get('shots') or 'all'} shots"),
    ]
    for compared, value in aspects:
        if _warn_if_different("tasks", compared, value):
            break  # the first difference is enough

    def orders(row: Result) -> list[tuple[object, ...]]:
        return [run.order for run in row.runs if run.order]

    shortest = min((len(order) for row in rows for order in orders(row)), default=0)
    _warn_if_different(
        "class order", rows, lambda row: frozenset(order[:shortest] for order in orders(row))
    )
    # A learner's network cannot be a frozen one, but it should start as the others do.
    backbones: list[tuple[Iterable[Result], Callable[[Result], Hashable]]] = [
        ((row for row in rows if not row.trains_network), _backbone),
        ((row for row in rows if " trained on " in row.backbone), _backbone),
        (rows, lambda row: row.backbone.partition(" ")[0]),
    ]
    any(_warn_if_different("backbone", compared, value) for compared, value in backbones)
    for row in rows:
        if row.pending_tasks:
            log.warning("'%s' stopped early: its figures are of the tasks that it did", row.label)
        if any(step.accuracy is None for step in row.steps) and not row.last_only:
            log.warning("'%s' lacks some tasks: its average is over the others", row.label)


def with_usual_names(results: Sequence[Result]) -> list[Result]:
    """Return the runs with fecam's names for their data, and their counts of unreached tasks."""
    runs = [replace(result, dataset=_dataset_name(result)) for result in results]
    return [_with_pending_tasks(run, runs) for run in runs]


def collate(runs: Sequence[Result], named: Collection[str] = ()) -> list[Result]:
    """Return the rows of a table, with runs that differ only in their seed joined.

    Under a label that the user `named`, runs are joined whatever their settings.
    """

    def experiment(run: Result) -> Hashable:
        """Return what runs must share to become one row."""
        protocol = _test_set(run), _class_counts(run), run.pending_tasks, run.settings.get("shots")
        how = (
            None
            if run.label in named
            else (_backbone(run), run.identity.get("code"), *sorted(_telling_settings(run).items()))
        )
        return run.label, run.dataset, run.bound, run.last_only, protocol, how

    rows = [row for same in _grouped(runs, experiment) for row in _join_seeds(same)]
    # A row that stopped early is marked as such, so it needs nothing else to tell it apart.
    alike = _grouped(rows, lambda row: (row.label, row.pending_tasks, row.protocol))
    rows = [row for same in alike for row in _with_distinct_labels(same)]
    for side_by_side in protocols_of(rows).values():
        _warn_of_differences(side_by_side)
    return rows
