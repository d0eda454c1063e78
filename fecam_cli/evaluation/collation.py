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
from fecam_cli.report.results import Result
from fecam_cli.settings import show

log = logging.getLogger(__name__)

INCIDENTAL = (  # settings that may differ between the runs of one experiment
    *("seed", "split_seed", "features", "data_dir", "preset"),
    *("dataset", "checkpoint", "skip_broken", "amp"),
)
OTHER_NAMES = {"cifar224": "cifar100", "imagenetr": "imagenet-r"}  # as other tools call them


def _grouped(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return list(groups.values())


def _dataset(result: Result) -> str:
    name = result.dataset.removeprefix("seq-")
    return OTHER_NAMES.get(name) or builtin_name(name) or name


def _classes(result: Result) -> tuple[int, ...]:
    return tuple(step.classes for step in result.steps)


def _backbone(result: Result) -> str:
    """The backbone's name. Features that were imported under one name may well be different."""
    imported = result.backbone == "imported"
    return f"imported ({result.identity.get('features', '')[:6]})" if imported else result.backbone


def _settings(result: Result) -> dict[str, str]:
    """What must be equal in runs that differ only in their seed."""
    training = " ".join(line for line in result.commands if line.startswith("fecam train-base"))
    flags = dict(re.findall(r"--(\S+) ?((?!--)\S*)", training))
    values = {key.replace("-", "_"): value for key, value in flags.items()} | result.settings
    return {key: show(value) for key, value in values.items() if key not in INCIDENTAL}


def _marked(results: Sequence[Result]) -> Iterator[Result]:
    """A run whose plan is unknown has stopped early if another goes on where it ends."""
    for result in results:
        own = _classes(result)
        others = (_classes(each) for each in results if each.dataset == result.dataset)
        longest = max(len(other) for other in others if other[: len(own)] == own)
        known = result.pending_tasks is not None
        yield result if known else replace(result, pending_tasks=longest - len(own))


def _merged(runs: Sequence[Result]) -> Iterator[Result]:
    """One row over the seeds. A second, different result of a seed gets a row of its own."""
    distinct = [
        same[-1] for same in _grouped(runs, lambda r: (r.seed, *(s.accuracy for s in r.steps)))
    ]
    by_seed = _grouped(distinct, lambda run: id(run) if run.seed is None else run.seed)
    for turn in range(max(map(len, by_seed))):
        row = [same[turn] for same in by_seed if same[turn:]]
        yield over_seeds(row) if row[1:] else row[0]


def _told_apart(rows: Sequence[Result]) -> Iterator[Result]:
    """Rows of one label, each with the first thing added in which all of them differ."""
    settings = list(map(_settings, rows))
    differing = sorted(
        {k for own in settings for k in own if len({s.get(k) for s in settings}) > 1}
    )
    ways = [
        [row.dataset for row in rows],
        [row.backbone for row in rows],
        [
            ", ".join(f"{k} {own.get(k, 'unset')}" for k in differing if len(differing) < 3)
            for own in settings
        ],
        [Path(row.sources[0]).name for row in rows],
        [row.sources[0] for row in rows],
        [f"run {number}" for number, _ in enumerate(rows, start=1)],
    ]
    marks = next(way for way in ways if len(set(way)) == len(rows))
    for row, mark in zip(rows, marks, strict=True):
        yield replace(row, label=f"{row.label}, {mark}") if rows[1:] else row


def _warn(
    what: str, rows: Sequence[Result], value: Callable[[Result], Hashable], quoted: bool = True
) -> None:
    """Warn if the rows for which something is known differ in it."""
    if len(groups := _grouped(filter(value, rows), value)) > 1:
        sides = [some((r.label for r in g), 3) + f" ({value(g[0])})" * quoted for g in groups]
        log.warning("the rows differ in their %s: %s", what, " against ".join(sides))


def _tasks(row: Result) -> str:
    counts = [step.classes for step in row.steps]
    tasks = len(counts) + (row.pending_tasks or 0)
    return f"{tasks} tasks" + f", from {counts[0]} classes" * bool(counts[0])


def _warn_of_differences(rows: Sequence[Result]) -> None:
    whole = [row for row in rows if not row.pending_tasks]
    counted = [row for row in rows if row.steps[0].classes]
    _warn("data set", rows, lambda row: row.dataset)
    if len({_tasks(row) for row in counted}) > 1 or len({len(row.steps) for row in whole}) > 1:
        _warn("tasks", rows, _tasks)
    else:
        _warn("tasks", whole, lambda row: _classes(row) if row in counted else None)
    shortest = min(
        (len(run.order) for row in rows for run in row.per_seed or [row] if run.order), default=0
    )
    _warn(
        "class order",
        rows,
        lambda row: frozenset(run.order[:shortest] for run in row.per_seed or [row] if run.order),
        quoted=False,
    )
    _warn("backbone", rows, _backbone)
    for row in rows:
        if row.pending_tasks:
            log.warning(
                "'%s' stopped early: its figures are those of the tasks that it did", row.label
            )
        if any(step.accuracy is None for step in row.steps):
            log.warning(
                "'%s' lacks some tasks' accuracy: its average is over the others", row.label
            )


def collate(results: Sequence[Result], named: Collection[str] = ()) -> list[Result]:
    """The rows of a table. Results under a label that the user `named` are one experiment."""

    def experiment(run: Result) -> Hashable:
        how = None if run.label in named else (_backbone(run), *sorted(_settings(run).items()))
        return run.label, run.dataset, _classes(run), run.pending_tasks, run.bound, how

    results = [replace(result, dataset=_dataset(result)) for result in results]
    rows = [row for same in _grouped(_marked(results), experiment) for row in _merged(same)]
    # A row that stopped early is marked as such, so it needs nothing else to tell it apart.
    alike = _grouped(rows, lambda row: (row.label, row.pending_tasks))
    rows = [row for same in alike for row in _told_apart(same)]
    _warn_of_differences(rows)
    return rows
