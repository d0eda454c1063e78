"""Results on standard output, as a table for people or in a format for programs."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from fecam_cli.cli.flags import Style
from fecam_cli.cli.notes import NOTES
from fecam_cli.errors import some
from fecam_cli.presets import PRESETS
from fecam_cli.report import tables
from fecam_cli.report.comparisons import (
    Layout,
    comparison_table,
    protocols_of,
    protocols_table,
    sessions_table,
)
from fecam_cli.report.formats import Table, printable
from fecam_cli.report.measures import percent
from fecam_cli.report.rendering import render
from fecam_cli.settings import show

if TYPE_CHECKING:
    from fecam_cli.report.results import Result
    from fecam_cli.run.preparing import Inspection
    from fecam_cli.run.status import Status
    from fecam_cli.run.studies.tuning import Tuning
    from fecam_cli.store.checkpoint import CheckpointHeader

MOST_SHOWN = 100  # rows of a table for people
UNWRAPPED = 10_000  # columns, where the output goes to a file or a pipe


def _print_for_people(shown: Sequence[Table]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    is_terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if is_terminal else UNWRAPPED
    console = Console(width=width, force_terminal=is_terminal, highlight=False)
    console.begin_capture()
    for table in shown:
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        columns = zip(table.group_of_column, table.header, table.numeric, strict=True)
        for group, own, numeric in columns:
            heading = f"{printable(group)}\n{own}" if group else own
            grid.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
        for index, row in enumerate(table.rows):
            styles = ["bold" if (index, k) in table.best else "" for k in range(len(row))]
            grid.add_row(*map(Text, map(printable, row), styles))
        console.print(Text(printable(table.title), style="bold"), grid, sep="\n")
        for note in table.notes:
            console.print(Text(printable(NOTES.wording(note)), style="dim"), soft_wrap="`" in note)
        if table is not shown[-1]:
            console.print()
    print("\n".join(line.rstrip() for line in console.end_capture().splitlines()))


def print_in_style(value: object, shown: Sequence[Table], style: Style) -> None:
    """Print `value` if the style is JSON, and otherwise the tables that show it."""
    if style is Style.json:
        print(json.dumps(msgspec.to_builtins(value), indent=2))
    elif style is Style.table:
        _print_for_people(shown)
    else:
        sys.stdout.write(render(shown, style.value))


def json_lines(values: Iterable[object]) -> None:
    """Print each value as a line of JSON, as soon as it comes."""
    for value in values:
        print(json.dumps(msgspec.to_builtins(value)), flush=True)


def training(header: "CheckpointHeader | None") -> None:
    """Print how well a finished training did on its base task."""
    if header and header.head_accuracy is not None:
        head = header.settings.get("head", "cosine").capitalize()
        print(f"{head} head, on the base task's test images: {header.head_accuracy:.2f}% accuracy")
    elif header and header.validation:
        scores = header.validation
        print(
            f"On {scores.images:,} validation images of the base task: "
            f"{scores.frozen:.2f}% accuracy frozen, {scores.adapted:.2f}% adapted"
        )


def result(result: "Result", style: Style) -> None:
    """Print the accuracy after each task, or for a folder of photos that of each class."""
    if result.is_of_folder:
        shown = [tables.classes_table(result)]
        if result.confusions:
            shown.append(tables.confusions_table(result))
        if result.coverage and style is not Style.csv:  # scripts read the tables that it has
            shown.append(tables.coverage_table(result))
    else:
        shown = [tables.steps_table(result), tables.summary_table(result)]
    print_in_style(result, shown, style)


def results(
    results: Sequence["Result"],
    title: str,
    style: Style,
    sessions: bool = False,
    layout: Layout | None = None,
) -> None:
    """Print a row for each method: its summary, or with `sessions` its accuracy after each task."""
    if not results:  # as in all but the first of torchrun's processes
        return
    datasets = {result.dataset for result in results if not result.quoted_from}
    if len(datasets) == 1 and any(datasets):
        title += f" on {datasets.pop()}"
    layout, protocols = layout or Layout(), protocols_of(results)
    if sessions:
        groups = {"": results} if style is Style.csv else protocols  # CSV has one table
        shown = [
            sessions_table(
                members,
                f"{', '.join(filter(None, [title, name]))}, after each session",
                layout.decimals,
            )
            for name, members in groups.items()
        ]
    elif len(protocols) > 1:
        shown = [protocols_table(results, title, layout)]
    else:
        shown = [comparison_table(results, title, layout)]
    print_in_style(results, shown, style)


def tuning(tuning: "Tuning", style: Style) -> None:
    """Print the accuracy of each combination of settings, or the best one for each seed."""
    table = _best_of_each_seed(tuning) if tuning.per_seed else _grid(tuning)
    if style is Style.table:
        table.notes.append(f"Next: `{tuning.command}`")
    if style is Style.table and not tuning.per_seed:
        table.notes.append(
            "In another class order these base classes come later, so it needs its own tuning: "
            f"`{tuning.for_other_orders}`"
        )
    print_in_style(tuning, [table], style)


def _best_of_each_seed(tuning: "Tuning") -> Table:
    rows = [
        [
            str(each.seed),
            *(show(each.best.get(n, "–")) for n in tuning.tuned),
            percent(each.accuracy),
        ]
        for each in tuning.per_seed
    ]
    return Table(
        title=f"The best settings of each class order, by accuracy (%) on {tuning.validation}",
        header=["seed", *tuning.tuned, "accuracy"],
        rows=rows,
        numeric=[True] * len(rows[0]),
    )


def _grid(tuning: "Tuning") -> Table:
    rows = [
        [*(show(each.settings.get(name, "–")) for name in tuning.tuned), percent(each.accuracy)]
        for each in tuning.grid
    ]
    best_row = [each.settings for each in tuning.grid].index(tuning.best)
    notes = [f"Best: {tuning.flags}"]
    if errors := [each.error for each in tuning.grid if each.error]:
        notes.insert(0, f"– cannot be fitted, as in: {errors[0]}")
    return Table(
        title=f"Accuracy (%) on {tuning.validation}",
        header=[*tuning.tuned, "accuracy"],
        rows=rows,
        numeric=[True] * len(rows[0]),
        notes=notes,
        best=frozenset({(best_row, len(tuning.tuned))}),
    )


def inspection(found: "Inspection", style: Style) -> None:
    """Print each class's number of images in each split."""
    rows = [
        [name, *map(str, counts.values()), found.examples.get(name, "")]
        for name, counts in found.counts.items()
    ]
    notes = [f"Domains: {some(found.domains, 20)}"] if found.domains else []
    if style is Style.table and len(rows) > MOST_SHOWN:
        notes.append(f"{len(rows) - MOST_SHOWN:,} more classes: --csv and --json list all.")
        rows = rows[:MOST_SHOWN]
    table = Table(
        title=found.summary,
        header=["class", *found.splits, "example"],
        rows=rows,
        numeric=[False, *[True] * len(found.splits), False],
        notes=notes,
    )
    print_in_style(found, [table], style)


def status(status: "Status", style: Style) -> None:
    """Print the classes of a run that was taught from photos, or else the state of each stage."""
    table = _photos_status(status) if status.from_photos and style is Style.table else None
    print_in_style(status, [table or _stages_status(status)], style)


def _photos_status(status: "Status") -> Table:
    notes = [f"Network: {status.network}"] if status.network else []
    if len(status.classes) > MOST_SHOWN:
        notes.insert(0, f"{len(status.classes) - MOST_SHOWN:,} more classes: --json lists all.")
    if status.counter_examples:
        notes.append(f"Counter-examples: {status.counter_examples:,}")
    if status.min_confidence:
        notes.append(f"An answer with a confidence below {status.min_confidence:g} is unknown.")
    check = status.last_check
    if check and check.accuracy is not None:
        since = "" if check.is_current else ", before the classifier last changed"
        notes.append(f"Last check: {percent(check.accuracy)}% right in {check.folder}{since}.")
    for name, stage in status.stages.items():
        if name != "evaluate" and stage.state not in ("current", "unused"):
            notes.append(f"Needs attention: {stage.detail}.")
    return Table(
        title=f"The classifier in {status.run_dir}",
        header=["class", "images"],
        rows=[[name, str(status.images.get(name, "?"))] for name in status.classes[:MOST_SHOWN]],
        numeric=[False, True],
        notes=notes + _next_steps(status),
    )


def _stages_status(status: "Status") -> Table:
    notes = []
    if status.classes:
        classes = [f"'{name}' ({status.images.get(name, '?')})" for name in status.classes]
        more = f" and {len(classes) - MOST_SHOWN:,} more" if len(classes) > MOST_SHOWN else ""
        notes.append(f"Classes (images): {', '.join(classes[:MOST_SHOWN])}{more}")
    return Table(
        title=f"Run directory {status.run_dir}",
        header=["stage", "state", "detail"],
        rows=[[name, each.state, each.detail] for name, each in status.stages.items()],
        numeric=[False] * 3,
        notes=notes + _next_steps(status),
    )


def _next_steps(status: "Status") -> list[str]:
    """Return the closing lines of `status`: what is wrong, what to type, and what can be undone."""
    notes, states = [], {each.state for each in status.stages.values()}
    if status.remains:
        notes.append(f"{status.remains}.")
    if status.next and states <= {"missing", "unused"}:
        notes.append(f"Next: `fecam add FOLDER` for your own photos, or `{status.next}`")
    elif status.next:
        notes.append(f"Next: `{status.next}`")
    elif states <= {"current", "unused"} and not status.remains:
        notes.append("Everything is current.")
    if status.undo:
        notes.append(f"`fecam undo` would take back {status.undo}.")
    if status.redo:
        notes.append(f"`fecam redo` would bring back {status.redo}.")
    return notes


def presets() -> None:
    """Print each preset, with the figure that its paper gives."""
    rows = []
    for name, preset in PRESETS.items():
        figure = f"{preset.published[preset.method]} {preset.figure.removesuffix('_accuracy')}"
        rows.append([name, preset.benchmark, figure])
    header = ["preset", "experiment", "published"]
    _print_for_people([Table(title="Presets", header=header, rows=rows, numeric=[False] * 3)])
