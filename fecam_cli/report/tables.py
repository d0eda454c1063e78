"""Results as tables, for the terminal, the page and the text formats alike.

Plain `evaluate` loads this module, so it imports nothing heavy.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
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
from fecam_cli.report.results import Published, Result, Spread


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    numeric: bool = True
    best: Sequence[int] = ()  # the rows to set in bold

    @property
    def filled(self) -> bool:
        """Whether any cell has a value."""
        return any(cell != MISSING for cell in self.cells)


def _table(
    title: str, columns: Sequence[_Column], notes: list[str], records: list[dict[str, Value]]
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


def _contests(results: Sequence[Result]) -> list[Hashable]:
    """Return, for each result, a key that it shares with those it competes with for bold.

    All have the same key, unless a method comes in several benchmarks.
    """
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


def _best_rows(results: Sequence[Result], scores: Sequence[float | None]) -> list[int]:
    """Return the rows with the best score of their contest. Bounds and unfinished runs lose."""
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
    """Return a table of the accuracies after each task that was scored."""
    steps = result.steps[-1:] if result.last_only else result.steps
    columns = [
        _Column("Task", [str(step.task) for step in steps]),
        _Column("Classes", [str(step.classes) for step in steps]),
        _Column("Top-1", [percent(step.accuracy) for step in steps]),
        _Column("Top-5", [percent(step.top5) for step in steps]),
        _Column("Old", [percent(step.old) for step in steps]),
        _Column("New", [percent(step.new) for step in steps]),
    ]
    keys = ["task", "classes", "accuracy", "top5", "old", "new"]
    if any(step.domain for step in steps):
        domains = [step.domain or MISSING for step in steps]
        columns.insert(1, _Column("Domain", domains, numeric=False))
        keys.append("domain")
    records: list[dict[str, Value]] = [
        {"label": result.label} | {key: getattr(step, key) for key in keys} for step in steps
    ]
    notes = ["Old: top-1 on the earlier tasks. New: top-1 on this task."]
    return _table(f"{name_of(result)}: accuracy after each task (%)", columns, notes, records)


def summary_table(result: Result) -> Table:
    """Return a table of the figures that sum the steps up, each with its meaning."""
    measures = measures_of(result)
    paper = _Column(
        "Paper", [percent(measure.comparable_published(result)) for measure in measures]
    )
    columns = [
        _Column("Figure", [measure.name for measure in measures], numeric=False),
        _Column("Ours" if paper.filled else "Value", [m.text(result) for m in measures]),
        *([paper] if paper.filled else []),
        _Column("Meaning", [measure.meaning for measure in measures], numeric=False),
    ]
    return _table(f"{name_of(result)}: summary (%)", columns, _notes([result]), _records([result]))


def _naming_columns(results: Sequence[Result]) -> list[_Column]:
    """Return the column of classifiers, and those of data, shots and seeds that differ."""
    seeds = [str(len(result.runs)) for result in results]
    shots = [str(result.settings.get("shots", "all")) for result in results]
    data = _Column("Data", [result.dataset for result in results], numeric=False)
    others = [data, _Column("Shots", shots), _Column("Seeds", seeds)]
    return [
        _Column("Classifier", list(map(name_of, results)), numeric=False),
        *(column for column in others if len(set(column.cells)) > 1),
    ]


def _drop(result: Result) -> float | None:
    """Return the accuracy after the first task less that after the last, if both are known."""
    first, last = result.steps[0].accuracy, result.last_accuracy
    return None if first is None or last is None else first - last


def sessions_table(results: Sequence[Result], title: str) -> Table:
    """Return a table with a row for each result, and its accuracy after each task."""
    longest = max(results, key=lambda result: len(result.steps)).steps
    counts = [step.classes for step in longest]
    # Class counts can head the columns only if they differ, and all results share them.
    by_classes = len(set(counts)) == len(counts) and all(
        [step.classes for step in result.steps] == counts[: len(result.steps)] for result in results
    )
    scores = {}
    for index, step in enumerate(longest):
        heading = str(step.classes if by_classes else step.task)
        scores[heading] = [
            each.steps[index].accuracy if index < len(each.steps) else None for each in results
        ]
    scores["Average"] = [result.average_accuracy for result in results]

    columns = _naming_columns(results)
    for heading, values in scores.items():
        cells = [percent(value) for value in values]
        columns.append(_Column(heading, cells, best=_best_rows(results, values)))
    drops = [_drop(result) for result in results]
    smallest = _best_rows(results, [None if drop is None else -drop for drop in drops])
    columns.append(_Column("Drop", [percent(drop) for drop in drops], best=smallest))

    heads = "by the number of classes seen" if by_classes else "from task 0"
    key = f"Top-1 accuracy in percent after each session, {heads}. Drop: the first less the last."
    return _table(title, columns, [key, *_notes(results, "Mean")], [])


def comparison_table(results: Sequence[Result], title: str) -> Table:
    """Return a table with a row for each result, without the columns that are all empty."""
    shown = [
        measure
        for measure in (AVERAGE, LAST, FORGETTING, *FEW_SHOT)
        if any(measure.of(result) is not None for result in results)
    ]
    figures = []
    for measure in shown:
        best = _best_rows(results, [measure.merit(result) for result in results])
        figures.append(_Column(measure.short, [measure.text(each) for each in results], best=best))
    figures += [
        _Column("Paper avg", [percent(AVERAGE.comparable_published(result)) for result in results]),
        _Column("Paper last", [percent(LAST.comparable_published(result)) for result in results]),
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
    }


def _records(results: Sequence[Result]) -> list[dict[str, Value]]:
    """Return the results as rows of CSV, without the columns that are empty for all."""
    records = [_record(result) for result in results]
    known = {key for record in records for key, value in record.items() if value is not None}
    return [{key: value for key, value in record.items() if key in known} for record in records]


def _seeds_in_words(result: Result, spread: Spread) -> str:
    """Say what a mean is over, such as "3 class orders" or "3 seeds, which give 2"."""
    seeds = len(result.per_seed or spread.seeds)
    order = "domain order" if any(run.steps[0].domain for run in result.per_seed) else "class order"
    over = counted(seeds, order if spread.orders == seeds else "seed")
    if spread.orders == 1 < seeds:
        return f"{over}, which all give the same {order}"
    if spread.orders and spread.orders < seeds:
        return f"{over}, which give {counted(spread.orders, order)}"
    return over


def _notes(results: Sequence[Result], shown: str = "Mean ± standard deviation") -> list[str]:
    """Return the notes under a table of these results: on seeds, bounds and the paper."""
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
    return [*dict.fromkeys(notes), *_context_notes(results)]


def _quoted_figures(result: Result, paper: Published) -> list[str]:
    """Return the paper's figures for a result's method in words, or else its only figure."""
    figures = [
        f"{measure.short.lower()} {percent(measure.published(result))}"
        for measure in (AVERAGE, LAST)
        if measure.published(result) is not None
    ]
    if figures:
        return [f"{name_of(result)} {', '.join(figures)}"]
    if len(paper.others) == 1:  # which is then the context of any method
        return [f"{name} {percent(figure)}" for name, figure in paper.others.items()]
    return []


def _context_notes(results: Sequence[Result]) -> list[str]:
    """Return notes with the published figures that may not stand beside ours, and why."""
    quotes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        paper = result.published
        if paper and not paper.comparable:
            reasons = "; ".join(reason.rstrip(".") for reason in paper.differences)
            quotes[paper.benchmark, reasons] += _quoted_figures(result, paper)
    notes = []
    for (benchmark, reasons), figures in quotes.items():
        if not figures:
            continue
        quoted = "; ".join(dict.fromkeys(figures))
        note = f"Context only, not comparable. The paper ({benchmark}) has: {quoted}."
        if reasons:
            note += f" This run differs: {reasons}."
        notes.append(note)
    return notes
