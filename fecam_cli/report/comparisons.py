"""Tables with a row for each method: on one protocol, on several, or after each task."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from fecam_cli.errors import UsageError, some
from fecam_cli.report.formats import MISSING, Table
from fecam_cli.report.measures import (
    AVERAGE,
    FEW_SHOT,
    FORGETTING,
    HEADLINE,
    LAST,
    Measure,
    duration,
    millions,
    name_of,
    percent,
    size,
)
from fecam_cli.report.notes import notes_on, notes_on_fewer_seeds, notes_on_schedule
from fecam_cli.report.results import Result
from fecam_cli.report.tables import Column, records_of, table_of

MEASURES = {measure.short.lower(): measure for measure in HEADLINE + FEW_SHOT}
KEPT = ("exemplars", "parameters", "stored")
# The share of the way from chance to no mistake at which a classifier has learned something.
ABOVE_CHANCE = 0.05


@dataclass(frozen=True)
class Layout:
    """What a table shows."""

    columns: Sequence[str] = ()  # by default, those that suit it
    decimals: int = 2

    def __post_init__(self) -> None:
        if unknown := [name for name in self.columns if name not in (*MEASURES, *KEPT)]:
            raise UsageError(
                f"there is no column {some(unknown)}",
                f"choose from {', '.join([*MEASURES, *KEPT])}",
            )


def protocols_of(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Return the results by protocol if a method comes in several, and otherwise as one group."""
    groups = defaultdict(list)
    for result in results:
        groups[result.protocol].append(result)
    entries = {(result.label.casefold(), result.protocol) for result in results}
    recurs = len(entries) > len({label for label, _ in entries})
    has_own_columns = len(groups) > 1 and any(result.quoted_from for result in results)
    return dict(groups) if recurs or has_own_columns else {"": list(results)}


def _contests(results: Sequence[Result]) -> list[Hashable]:
    """Return, for each result, a key that it shares with those it competes with for bold.

    All have the same key, unless a method comes in several protocols.
    """
    entries = {(each.method, bool(each.identity), each.protocol) for each in results}
    recurs = len(entries) > len({entry[:2] for entry in entries})
    return [each.protocol if recurs else None for each in results]


def _is_at_chance(result: Result) -> bool:
    classes = result.steps[-1].classes if result.steps else 0
    if classes < 2 or result.last_accuracy is None:
        return False
    chance = 100 / classes
    return result.last_accuracy < chance + ABOVE_CHANCE * (100 - chance)


def _best_rows(
    results: Sequence[Result], scores: Sequence[float | None], decimals: int
) -> list[int]:
    """Return the rows with the best score of their contest. Bounds and unfinished runs lose."""
    contests = defaultdict[Hashable, dict[int, float]](dict)
    for row, (contest, score) in enumerate(zip(_contests(results), scores, strict=True)):
        if score is not None and not (results[row].bound or results[row].pending_tasks):
            contests[contest][row] = round(score, decimals)
    return [
        row
        for rivals in contests.values()
        for row, score in rivals.items()
        if len(rivals) > 1 and score == max(rivals.values())
    ]


def winners(results: Sequence[Result], measure: Measure) -> list[int]:
    """Return the rows that a comparison's table sets in bold for this figure."""
    return list(_measure_column(results, measure, Layout().decimals).best)


def _least_loss(
    results: Sequence[Result], losses: Sequence[float | None], decimals: int
) -> list[int]:
    """Return the rows that lost least. One that has learned nothing had nothing to lose."""
    merits = [
        None if loss is None or _is_at_chance(result) else -loss
        for result, loss in zip(results, losses, strict=True)
    ]
    return _best_rows(results, merits, decimals)


def _measure_column(results: Sequence[Result], measure: Measure, decimals: int) -> Column:
    best = _least_loss if measure.is_a_loss else _best_rows
    return Column(
        measure.short,
        [measure.text(result, decimals) for result in results],
        best=best(results, [measure.of(result) for result in results], decimals),
    )


def _kept_column(results: Sequence[Result], name: str) -> Column:
    """Return the column of one of the things that a method keeps."""

    def cell(result: Result) -> str:
        if name == "exemplars":
            is_known = result.identity or result.exemplars is not None
            return f"{result.exemplars or 0:,}" if is_known else MISSING
        return millions(result.parameters) if name == "parameters" else size(result.stored_bytes)

    return Column(name.capitalize(), list(map(cell, results)))


def _chosen_columns(results: Sequence[Result], names: Sequence[str], decimals: int) -> list[Column]:
    return [
        _kept_column(results, name)
        if name in KEPT
        else _measure_column(results, MEASURES[name], decimals)
        for name in names
    ]


def _network(result: Result) -> str:
    """Say whether a method trains its network on every task, if that is known."""
    if not result.identity:
        return MISSING
    return "trained" if result.trains_network else "frozen"


def _naming_columns(results: Sequence[Result]) -> list[Column]:
    """Return the column of classifiers, and those of data, shots and seeds that differ."""
    measured = [result for result in results if not result.quoted_from]

    def if_it_differs(
        heading: str, value: Callable[[Result], object], numeric: bool
    ) -> list[Column]:
        cells = [MISSING if result.quoted_from else str(value(result)) for result in results]
        return [Column(heading, cells, numeric)] if len(set(map(value, measured))) > 1 else []

    columns = [Column("Classifier", list(map(name_of, results)), numeric=False)]
    if len(protocols_of(results)) > 1:
        columns.append(Column("Protocol", [result.protocol for result in results], numeric=False))
    if any(result.trains_network for result in results):
        columns.append(Column("Network", list(map(_network, results)), numeric=False))
    return [
        *columns,
        *if_it_differs("Data", lambda result: result.dataset, numeric=False),
        *if_it_differs("Shots", lambda result: result.settings.get("shots", "all"), numeric=True),
        *if_it_differs("Seeds", lambda result: len(result.runs), numeric=True),
    ]


def _notes(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    """Return the key to the columns with these names, and the notes on the results."""
    meanings = [f"{MEASURES[n].short}: {MEASURES[n].meaning}." for n in names if n in MEASURES]
    notes = [" ".join(["In percent.", *meanings])]
    if any(result.trains_network for result in results):
        notes.append("Network: trained on every task, or frozen after the first.")
        if "stored" in names:
            notes[-1] += " Stored: all that a method keeps besides one backbone."
        notes += notes_on_schedule(results)
    return [*notes, *notes_on(results)]


def comparison_table(results: Sequence[Result], title: str, layout: Layout | None = None) -> Table:
    """Return a table with a row for each result, without the columns that are all empty."""
    layout = layout or Layout()
    usual = (AVERAGE, LAST, FORGETTING, *FEW_SHOT)
    names = [m.short.lower() for m in usual if any(m.of(each) is not None for each in results)]
    figures = _chosen_columns(results, layout.columns or names, layout.decimals)
    if not layout.columns:
        for heading, measure in (("Paper avg", AVERAGE), ("Paper last", LAST)):
            values = map(measure.comparable_published, results)
            figures.append(Column(heading, [percent(value, layout.decimals) for value in values]))
        figures.append(Column("Time", [duration(result.seconds) for result in results]))
        kept = KEPT if any(result.trains_network for result in results) else ["stored"]
        figures += _chosen_columns(results, kept, layout.decimals)
        names += kept
    notes = _notes(results, layout.columns or names)
    if len(set(_contests(results))) > 1:
        notes.append("Bold: the best among the rows with the same data and tasks.")
    columns = [*_naming_columns(results), *(column for column in figures if column.filled)]
    return replace(table_of(title, columns, notes, records_of(results)), has_labels=True)


def protocols_table(results: Sequence[Result], title: str, layout: Layout) -> Table:
    """Return a table with a row for each method, and a group of columns for each protocol."""
    by_name = defaultdict(list)
    for result in results:
        by_name[name_of(result)].append(result)
    places = {name: row for row, name in enumerate(by_name)}
    columns = [Column("Classifier", list(by_name), numeric=False)]
    names = layout.columns or ("average", "last")
    if any(result.trains_network for result in results):
        columns.append(Column("Network", [_network(each[0]) for each in by_name.values()], False))
        if "exemplars" not in names:
            counts = (_kept_column(each, "exemplars").cells for each in by_name.values())
            columns.append(Column("Exemplars", [" / ".join(dict.fromkeys(c)) for c in counts]))
    groups = [("", len(columns))]
    for protocol, members in protocols_of(results).items():
        rows = [places[name_of(result)] for result in members]
        for column in _chosen_columns(members, names, layout.decimals):
            cells = dict(zip(rows, column.cells, strict=True))
            spread_out = [cells.get(row, MISSING) for row in range(len(places))]
            columns.append(column._replace(cells=spread_out, best=[rows[k] for k in column.best]))
        groups.append((protocol, len(names)))
    notes = _notes(results, names) + notes_on_fewer_seeds(results)
    table = table_of(title, columns, notes, records_of(results))
    return replace(table, groups=groups, has_labels=True)


def _drop(result: Result) -> float | None:
    """Return the accuracy after the first task less that after the last, if both are known."""
    first, last = result.steps[0].accuracy if result.steps else None, result.last_accuracy
    return None if first is None or last is None else first - last


def sessions_table(results: Sequence[Result], title: str, decimals: int = 2) -> Table:
    """Return a table with a row for each result, and its accuracy after each task."""
    longest = max(results, key=lambda result: len(result.steps)).steps
    counts = [step.classes for step in longest]
    # Class counts can head the columns only if they differ, and all results share them.
    by_classes = len(set(counts)) == len(counts) and all(
        [step.classes for step in result.steps] == counts[: len(result.steps)] for result in results
    )
    scores = {}
    for index, step in enumerate(longest):
        known = [
            each.steps[index].accuracy if index < len(each.steps) else None for each in results
        ]
        if step is longest[-1]:
            known = [
                r.last_accuracy if r.quoted_from else k for r, k in zip(results, known, strict=True)
            ]
        scores[str(step.classes if by_classes else step.task)] = known
    scores["Average"] = [result.average_accuracy for result in results]

    columns = _naming_columns(results)
    for heading, values in scores.items():
        cells = [percent(value, decimals) for value in values]
        columns.append(Column(heading, cells, best=_best_rows(results, values, decimals)))
    drops = [_drop(result) for result in results]
    cells = [percent(drop, decimals) for drop in drops]
    columns.append(Column("Drop", cells, best=_least_loss(results, drops, decimals)))

    heads = "by the number of classes seen" if by_classes else "from task 0"
    key = f"Top-1 accuracy in percent after each session, {heads}. Drop: the first less the last."
    return replace(table_of(title, columns, [key, *notes_on(results, "Mean")], []), has_labels=True)
