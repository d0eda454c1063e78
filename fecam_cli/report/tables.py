"""Results as tables, for the terminal, the page and the text formats alike.

Plain `evaluate` loads this module, so it imports nothing heavy.
"""

from collections import defaultdict
from collections.abc import Sequence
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
from fecam_cli.report.results import Result


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True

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
    )


def steps_table(result: Result) -> Table:
    """A row for each step."""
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


def comparison_table(results: Sequence[Result], title: str) -> Table:
    """A row for each result, without the columns that are empty for all."""
    shown = [
        measure
        for measure in (AVERAGE, LAST, FORGETTING, *FEW_SHOT)
        if any(measure.of(result) is not None for result in results)
    ]
    figures = [
        *(_Column(m.short, [m.text(result) for result in results]) for m in shown),
        _Column("Paper avg", [percent(AVERAGE.beside(result)) for result in results]),
        _Column("Paper last", [percent(LAST.beside(result)) for result in results]),
        _Column("Time", [duration(result.seconds) for result in results]),
        _Column("Stored", [size(result.stored_bytes) for result in results]),
    ]
    columns = [
        _Column("Classifier", [name_of(result) for result in results], numeric=False),
        *(column for column in figures if column.filled),
    ]
    key = " ".join(["In percent.", *(f"{m.short}: {m.meaning}." for m in shown)])
    return _table(title, columns, [key, *_notes(results)], _records(results))


def classes_table(result: Result) -> Table:
    """The accuracy on each class of a labelled folder."""
    images = sum(each.samples for each in result.per_class)
    return Table(
        title=f"{name_of(result)} on {result.dataset}",
        header=["Class", "Images", "Top-1 (%)"],
        rows=[[each.label, str(each.samples), percent(each.accuracy)] for each in result.per_class],
        numeric=[False, True, True],
        notes=[f"Accuracy on all {images:,} images: {percent(result.last_accuracy)}%"],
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
    }


def _records(results: Sequence[Result]) -> list[dict[str, Value]]:
    records = [_record(result) for result in results]
    known = {key for record in records for key, value in record.items() if value is not None}
    return [{key: value for key, value in record.items() if key in known} for record in records]


def _notes(results: Sequence[Result]) -> list[str]:
    notes = [
        f"Mean ± standard deviation over {counted(len(result.spread.seeds), 'class order')}."
        for result in results
        if result.spread
    ]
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
        if figures and (paper := result.published) and not paper.comparable:
            reasons = "; ".join(reason.rstrip(".") for reason in paper.differences)
            quotes[paper.benchmark, reasons].append(f"{name_of(result)} {', '.join(figures)}")
    return [
        f"Context only, not comparable. The paper ({benchmark}) has: {'; '.join(figures)}."
        + (f" This run differs: {reasons}." if reasons else "")
        for (benchmark, reasons), figures in quotes.items()
    ]
