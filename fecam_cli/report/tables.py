"""One result as tables, for the terminal, the page and the text formats alike.

Plain `evaluate` loads this module, so it imports nothing heavy.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fecam_cli.errors import counted
from fecam_cli.report.formats import MISSING, Table, Value
from fecam_cli.report.measures import (
    AVERAGE,
    FEW_SHOT,
    HEADLINE,
    LAST,
    measures_of,
    name_of,
    percent,
)
from fecam_cli.report.notes import notes_on
from fecam_cli.report.results import Result


class Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True
    best: Sequence[int] = ()  # the rows to set in bold

    @property
    def filled(self) -> bool:
        """Whether any cell has a value."""
        return any(cell != MISSING for cell in self.cells)


def table_of(
    title: str, columns: Sequence[Column], notes: list[str], records: list[dict[str, Value]]
) -> Table:
    """Return the table that has these columns."""
    return Table(
        title=title,
        header=[column.heading for column in columns],
        rows=[list(row) for row in zip(*(column.cells for column in columns), strict=True)],
        numeric=[column.numeric for column in columns],
        notes=notes,
        records=records,
        best=frozenset((row, k) for k, column in enumerate(columns) for row in column.best),
    )


def steps_table(result: Result) -> Table:
    """Return a table of the accuracies after each task that was scored."""
    steps = result.steps[-1:] if result.last_only else result.steps
    columns = [
        Column("Task", [str(step.task) for step in steps]),
        Column("Classes", [str(step.classes) for step in steps]),
        Column("Top-1", [percent(step.accuracy) for step in steps]),
        Column("Top-5", [percent(step.top5) for step in steps]),
        Column("Old", [percent(step.old) for step in steps]),
        Column("New", [percent(step.new) for step in steps]),
    ]
    keys = ["task", "classes", "accuracy", "top5", "old", "new"]
    if any(step.domain for step in steps):
        domains = [step.domain or MISSING for step in steps]
        columns.insert(1, Column("Domain", domains, numeric=False))
        keys.append("domain")
    records: list[dict[str, Value]] = [
        {"label": result.label} | {key: getattr(step, key) for key in keys} for step in steps
    ]
    notes = ["Old: top-1 on the earlier tasks. New: top-1 on this task."]
    return table_of(f"{name_of(result)}: accuracy after each task (%)", columns, notes, records)


def summary_table(result: Result) -> Table:
    """Return a table of the figures that sum the steps up, each with its meaning."""
    measures = measures_of(result)
    paper = Column("Paper", [percent(measure.comparable_published(result)) for measure in measures])
    columns = [
        Column("Figure", [measure.name for measure in measures], numeric=False),
        Column("Ours" if paper.filled else "Value", [m.text(result) for m in measures]),
        *([paper] if paper.filled else []),
        Column("Meaning", [measure.meaning for measure in measures], numeric=False),
    ]
    return table_of(
        f"{name_of(result)}: summary (%)", columns, notes_on([result]), records_of([result])
    )


def _unknown_notes(result: Result) -> list[str]:
    """Return a line on how many of a folder's images were called unknown, if that was counted."""
    found = result.unknowns
    if found is None:
        return []
    if not found.known_images:
        return [f"Called unknown: {found.caught:,} of the {counted(found.foreign_images, 'image')}"]
    note = f"Called unknown: {found.refused:,} of those {found.known_images:,}"
    if found.foreign_images:
        foreign = counted(found.foreign_images, "image")
        note += f", and {found.caught:,} of the {foreign} of classes that were not taught"
    if found.refused:
        return [note, "An image that is called unknown still counts by its nearest class."]
    return [note]


def classes_table(result: Result) -> Table:
    """Return a table of the accuracy on each class of a labelled folder."""
    images = sum(each.samples for each in result.per_class)
    rows = [[each.label, str(each.samples), percent(each.accuracy)] for each in result.per_class]
    accuracy = f"Accuracy on all {images:,} images: {percent(result.last_accuracy)}%"
    csv_header = ("Class", "Images", "Top-1 (%)")  # which scripts read
    return Table(
        title=f"Right answers on {result.dataset}",
        header=["Class", "Images", "Right (%)"],
        rows=rows,
        numeric=[False, True, True],
        notes=[accuracy if images else "No image is of a taught class.", *_unknown_notes(result)],
        records=[dict(zip(csv_header, row, strict=True)) for row in rows],
    )


def coverage_table(result: Result) -> Table:
    """Return a table of how many of a folder's images are answered at each least confidence."""
    found = result.unknowns
    assert found is not None
    images, rows = found.known_images + found.foreign_images, []
    for each in result.coverage:
        is_in_use = each.min_confidence == (result.min_confidence or 0)
        rows.append(
            [
                f"{each.min_confidence:g}" + (" (in use)" if is_in_use else ""),
                f"{each.answered:,}",
                percent(100 * each.answered / images),
                f"{each.right:,}",
                percent(100 * each.right / each.answered if each.answered else None),
                f"{each.foreign:,}",
            ]
        )
    header = ["Least confidence", "Answered", "Of all (%)", "Right", "Of those (%)", "Untaught"]
    notes = ["The other images are called unknown. --min-confidence sets the level."]
    if found.foreign_images:
        notes.append("Untaught: answered, though its class was never taught.")
    columns = len(header) if found.foreign_images else len(header) - 1
    return Table(
        title=f"Answers for {counted(images, 'image')}, by confidence",
        header=header[:columns],
        rows=[row[:columns] for row in rows],
        numeric=[False, *[True] * (columns - 1)],
        notes=notes,
    )


def confusions_table(result: Result) -> Table:
    """Return a table of the commonest mistakes, on a labelled folder or after the last task."""
    if result.is_of_folder:
        title, unit = "The most confused classes", "Images"
        note = "Share: percent of the true class's images."
    else:
        title = f"{name_of(result)}: most confused classes"
        unit = "Samples"
        note = "After the final task. Share: percent of the true class's test samples."
    return Table(
        title=title,
        header=["True class", "Taken for", unit, "Share"],
        rows=[[c.label, c.predicted, f"{c.count:,}", percent(c.share)] for c in result.confusions],
        numeric=[False, False, True, True],
        notes=[note],
    )


def _record(result: Result) -> dict[str, Value]:
    """Return a result's figures as one row of CSV, by column name."""
    return {
        "label": result.label,
        "upper_bound": int(result.bound),
        **{measure.key: measure.of(result) for measure in HEADLINE + FEW_SHOT},
        **{f"{measure.key}_std": measure.deviation(result) for measure in HEADLINE},
        **{
            f"paper_{measure.key}": measure.comparable_published(result)
            for measure in (AVERAGE, LAST)
        },
        "seconds": result.seconds,
        "stored_bytes": result.stored_bytes,
        "dataset": result.dataset if result.sources else None,
        "pending_tasks": result.pending_tasks if result.sources else None,
        "protocol": result.protocol or None,
        "trains_network": 1 if result.trains_network else None,
        "exemplars": result.exemplars,
        "parameters": result.parameters,
        "copies": result.copies or None,
        "quoted_from": result.quoted_from,
    }


def records_of(results: Sequence[Result]) -> list[dict[str, Value]]:
    """Return the results as rows of CSV, without the columns that are empty for all."""
    records = [_record(result) for result in results]
    known = {key for record in records for key, value in record.items() if value is not None}
    return [{key: value for key, value in record.items() if key in known} for record in records]
