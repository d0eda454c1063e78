"""Results as tables, for the terminal, the page and the text formats alike.

Plain `evaluate` loads this module, so it imports nothing heavy.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fecam_cli.errors import counted
from fecam_cli.report.formats import MISSING, Table, Value
from fecam_cli.report.measures import (
    AVERAGE,
    FEW_SHOT,
    FORGETTING,
    HEADLINE,
    LAST,
    duration,
    measures_of,
    name_of,
    percent,
    size,
)
from fecam_cli.report.results import Result, Spread


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True
    best: Sequence[int] = ()  # the rows to set in bold

    @property
    def filled(self) -> bool:
        return any(cell != MISSING for cell in self.cells)


def _table(
    title: str, columns: Sequence[_Column], notes: list[str], records: list[dict[str, Value]]
) -> Table:
    return Table(
        title=title,
        header=[column.heading for column in columns],
        rows=[list(row) for row in zip(*(column.cells for column in columns), strict=True)],
        numeric=[column.numeric for column in columns],
        notes=notes,
        records=records,
        best=frozenset((row, k) for k, column in enumerate(columns) for row in column.best),
    )


def _contests(results: Sequence[Result]) -> list[Hashable]:
    """What each row competes in: one contest, unless a method comes in several benchmarks."""
    benchmarks: list[Hashable] = [
        (each.dataset, tuple(step.classes for step in each.steps), bool(each.few_shot))
        for each in results
    ]
    entries = {
        (each.method, bool(each.identity), benchmark)  # only fecam's own results have an identity
        for each, benchmark in zip(results, benchmarks, strict=True)
        if not each.pending_tasks
    }
    recurs = len(entries) > len({entry[:2] for entry in entries})
    return benchmarks if recurs else [None] * len(results)


def _best(results: Sequence[Result], scores: Sequence[float | None]) -> list[int]:
    """The rows with the highest score in their contest, without bounds and unfinished runs."""
    contests = defaultdict[Hashable, dict[int, float]](dict)
    for row, (contest, score) in enumerate(zip(_contests(results), scores, strict=True)):
        if score is not None and not (results[row].bound or results[row].pending_tasks):
            contests[contest][row] = round(score, 2)
    return [
        row
        for rivals in contests.values()
        for row, score in rivals.items()
        if len(rivals) > 1 and score == max(rivals.values())
    ]


def steps_table(result: Result) -> Table:
    """A row for each step that was scored."""
    result = replace(result, steps=result.steps[-1:]) if result.last_only else result
    counts = {"task": "Task", "classes": "Classes"}
    scores = {"accuracy": "Top-1", "top5": "Top-5", "old": "Old", "new": "New"}
    records: list[dict[str, Value]] = [
        {"label": result.label} | {key: getattr(step, key) for key in counts | scores}
        for step in result.steps
    ]
    columns = [
        _Column(heading, [write(getattr(step, key)) for step in result.steps])
        for headings, write in ((counts, "{}".format), (scores, percent))
        for key, heading in headings.items()
    ]
    if any(step.domain for step in result.steps):
        domains = [step.domain or MISSING for step in result.steps]
        columns.insert(1, _Column("Domain", domains, numeric=False))
        records = [
            each | {"domain": step.domain} for each, step in zip(records, result.steps, strict=True)
        ]
    notes = ["Old: top-1 on the earlier tasks. New: top-1 on this task."]
    return _table(f"{name_of(result)}: accuracy after each task (%)", columns, notes, records)


def summary_table(result: Result) -> Table:
    """A row for each figure that sums the steps up, with its meaning."""
    measures = measures_of(result)
    paper = _Column("Paper", [percent(measure.beside(result)) for measure in measures])
    columns = [
        _Column("Figure", [measure.name for measure in measures], numeric=False),
        _Column("Ours" if paper.filled else "Value", [m.text(result) for m in measures]),
        *([paper] if paper.filled else []),
        _Column("Meaning", [measure.meaning for measure in measures], numeric=False),
    ]
    return _table(f"{name_of(result)}: summary (%)", columns, _notes([result]), _records([result]))


def _naming_columns(results: Sequence[Result]) -> list[_Column]:
    """What tells the rows apart: the classifier, and any data, shots and seeds that differ."""
    seeds = [str(len(result.runs)) for result in results]
    shots = [str(result.settings.get("shots", "all")) for result in results]
    data = _Column("Data", [result.dataset for result in results], numeric=False)
    others = [data, _Column("Shots", shots), _Column("Seeds", seeds)]
    return [
        _Column("Classifier", list(map(name_of, results)), numeric=False),
        *(column for column in others if len(set(column.cells)) > 1),
    ]


def sessions_table(results: Sequence[Result], title: str) -> Table:
    """A row for each result, and a column for its accuracy after each task."""
    longest = max(results, key=lambda result: len(result.steps)).steps
    counts = [step.classes for step in longest]
    by_classes = len(set(counts)) == len(counts) and all(
        [step.classes for step in result.steps] == counts[: len(result.steps)] for result in results
    )
    scores = {
        str(step.classes if by_classes else step.task): [
            result.steps[k].accuracy if k < len(result.steps) else None for result in results
        ]
        for k, step in enumerate(longest)
    }
    scores["Average"] = [result.average_accuracy for result in results]
    ends = [(result.steps[0].accuracy, result.last_accuracy) for result in results]
    drops = [None if first is None or last is None else first - last for first, last in ends]
    columns = [
        *_naming_columns(results),
        *(
            _Column(k, list(map(percent, own)), best=_best(results, own))
            for k, own in scores.items()
        ),
        _Column("Drop", list(map(percent, drops)), best=_best(results, [d and -d for d in drops])),
    ]
    heads = "by the number of classes seen" if by_classes else "from task 0"
    key = f"Top-1 accuracy in percent after each session, {heads}. Drop: the first less the last."
    return _table(title, columns, [key, *_notes(results, "Mean")], [])


def comparison_table(results: Sequence[Result], title: str) -> Table:
    """A row for each result, without the columns that are empty for all."""
    shown = [
        measure
        for measure in (AVERAGE, LAST, FORGETTING, *FEW_SHOT)
        if any(measure.of(result) is not None for result in results)
    ]
    figures = [
        *(
            _Column(
                m.short,
                list(map(m.text, results)),
                best=_best(results, list(map(m.merit, results))),
            )
            for m in shown
        ),
        _Column("Paper avg", [percent(AVERAGE.beside(result)) for result in results]),
        _Column("Paper last", [percent(LAST.beside(result)) for result in results]),
        _Column("Time", [duration(result.seconds) for result in results]),
        _Column("Stored", [size(result.stored_bytes) for result in results]),
    ]
    columns = [
        *_naming_columns(results),
        *(column for column in figures if column.filled),
    ]
    key = " ".join(["In percent.", *(f"{m.short}: {m.meaning}." for m in shown)])
    return _table(title, columns, [key, *_notes(results)], _records(results))


def _unknown_notes(result: Result) -> list[str]:
    if (found := result.unknowns) is None:
        return []
    foreign = counted(found.foreign_images, "image")
    return [
        f"Called unknown: {found.refused:,} of those {found.known_images:,}"
        + f", and {found.caught:,} of the {foreign} of other classes" * bool(found.foreign_images)
    ]


def classes_table(result: Result) -> Table:
    """The accuracy on each class of a labelled folder."""
    images = sum(each.samples for each in result.per_class)
    return Table(
        title=f"{name_of(result)} on {result.dataset}",
        header=["Class", "Images", "Top-1 (%)"],
        rows=[[each.label, str(each.samples), percent(each.accuracy)] for each in result.per_class],
        numeric=[False, True, True],
        notes=[
            f"Accuracy on all {images:,} images: {percent(result.last_accuracy)}%",
            *_unknown_notes(result),
        ],
    )


def confusions_table(result: Result) -> Table:
    """The commonest mistakes after the last task."""
    return Table(
        title=f"{name_of(result)}: most confused classes",
        header=["True class", "Taken for", "Samples", "Share"],
        rows=[[c.label, c.predicted, f"{c.count:,}", percent(c.share)] for c in result.confusions],
        numeric=[False, False, True, True],
        notes=["After the final task. Share: percent of the true class's test samples."],
    )


def _record(result: Result) -> dict[str, Value]:
    return {
        "label": result.label,
        "upper_bound": int(result.bound),
        **{measure.key: measure.of(result) for measure in HEADLINE + FEW_SHOT},
        **{f"{measure.key}_std": measure.deviation(result) for measure in HEADLINE},
        **{f"paper_{measure.key}": measure.beside(result) for measure in (AVERAGE, LAST)},
        "seconds": result.seconds,
        "stored_bytes": result.stored_bytes,
        "dataset": result.dataset if result.sources else None,
        "pending_tasks": result.pending_tasks if result.sources else None,
    }


def _records(results: Sequence[Result]) -> list[dict[str, Value]]:
    records = [_record(result) for result in results]
    known = {key for record in records for key, value in record.items() if value is not None}
    return [{key: value for key, value in record.items() if key in known} for record in records]


def _seeds_in_words(result: Result, spread: Spread) -> str:
    seeds = len(result.per_seed or spread.seeds)
    order = "domain order" if any(run.steps[0].domain for run in result.per_seed) else "class order"
    over = counted(seeds, order if spread.orders == seeds else "seed")
    if spread.orders == 1 < seeds:
        return f"{over}, which all give the same {order}"
    if spread.orders and spread.orders < seeds:
        return f"{over}, which give {counted(spread.orders, order)}"
    return over


def _notes(results: Sequence[Result], shown: str = "Mean ± standard deviation") -> list[str]:
    seeds = dict.fromkeys(_seeds_in_words(each, each.spread) for each in results if each.spread)
    notes = [f"{shown} over {' or '.join(seeds)}."] if seeds else []
    if len(set(_contests(results))) > 1:
        notes.append("Bold: the best among the rows with the same data and tasks.")
    if any(result.bound for result in results):
        notes.append("An upper bound saw data that the protocol forbids: it is not a method.")
    notes += [
        f"Paper: as published for {result.published.benchmark}."
        for result in results
        if result.published and result.published.comparable
    ]
    return [*dict.fromkeys(notes), *_context(results)]


def _context(results: Sequence[Result]) -> list[str]:
    """Published figures that may not stand beside ours, with the reasons."""
    quotes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        figures = [
            f"{measure.short.lower()} {percent(figure)}"
            for measure in (AVERAGE, LAST)
            if (figure := measure.published(result)) is not None
        ]
        if (paper := result.published) and not paper.comparable:
            own = [f"{name_of(result)} {', '.join(figures)}"] * bool(figures)
            # Where a paper has one figure alone, that is the context of any method.
            only = [f"{k} {percent(v)}" for k, v in paper.others.items() if len(paper.others) == 1]
            reasons = "; ".join(reason.rstrip(".") for reason in paper.differences)
            quotes[paper.benchmark, reasons] += own or only
    return [
        f"Context only, not comparable. The paper ({benchmark}) has: "
        + f"{'; '.join(dict.fromkeys(figures))}."
        + (f" This run differs: {reasons}." if reasons else "")
        for (benchmark, reasons), figures in quotes.items()
        if figures
    ]
