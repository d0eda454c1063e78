"""Results on standard output, as a table for people or in a format for programs."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fecam_cli.cli.flags import Style
from fecam_cli.errors import counted, some
from fecam_cli.report import tables
from fecam_cli.report.formats import Table, printable
from fecam_cli.report.measures import percent
from fecam_cli.report.rendering import render
from fecam_cli.settings import show

if TYPE_CHECKING:
    from fecam_cli.commands.add import Added
    from fecam_cli.commands.inspect import Inspection
    from fecam_cli.commands.status import Status
    from fecam_cli.commands.tune import Tuning
    from fecam_cli.report.results import Result
    from fecam_cli.run.answers import Prediction

MOST_SHOWN, FEW_TESTED = 100, 10
UNWRAPPED = 10_000  # columns, where the output goes to a file or a pipe


def _for_people(shown: Sequence[Table]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as Grid
    from rich.text import Text

    terminal = sys.stdout.isatty()
    width = shutil.get_terminal_size().columns if terminal else UNWRAPPED
    console = Console(width=width, force_terminal=terminal, highlight=False)
    console.begin_capture()
    for table in shown:
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading, numeric in zip(table.header, table.numeric, strict=True):
            grid.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
        for index, row in enumerate(table.rows):
            looks = ("bold" * ((index, column) in table.best) for column in range(len(row)))
            grid.add_row(*map(Text, map(printable, row), looks))
        console.print(Text(printable(table.title), style="bold"), grid, sep="\n")
        for note in table.notes:
            console.print(Text(printable(note), style="dim"))
        if table is not shown[-1]:
            console.print()
    print("\n".join(line.rstrip() for line in console.end_capture().splitlines()))


def _print(value: object, shown: Sequence[Table], style: Style) -> None:
    if style is Style.json:
        import json

        import msgspec

        print(json.dumps(msgspec.to_builtins(value), indent=2))
    elif style is Style.table:
        _for_people(shown)
    else:
        sys.stdout.write(render(shown, style.value))


def result(result: "Result", style: Style) -> None:
    shown = [tables.steps_table(result), tables.summary_table(result)]
    if result.per_class:  # a folder has no steps to tell of
        shown = [
            tables.classes_table(result),
            *[tables.confusions_table(result)] * bool(result.confusions),
        ]
    _print(result, shown, style)


def results(results: Sequence["Result"], title: str, style: Style, sessions: bool = False) -> None:
    datasets = {result.dataset for result in results}
    title += f" on {results[0].dataset}" * (len(datasets) == 1 and all(datasets))
    title += ", after each session" * sessions
    make = tables.sessions_table if sessions else tables.comparison_table
    _print(results, [make(results, title)], style)


def tuning(tuning: "Tuning", style: Style) -> None:
    rows = [
        [*(show(each.settings.get(name, "–")) for name in tuning.tuned), percent(each.accuracy)]
        for each in tuning.grid
    ]
    best = [each.settings for each in tuning.grid].index(tuning.best)
    errors = [each.error for each in tuning.grid if each.error]
    table = Table(
        title=f"Accuracy (%) on {tuning.validation}",
        header=[*tuning.tuned, "accuracy"],
        rows=rows,
        numeric=[True] * len(rows[0]),
        notes=[
            *(f"– cannot be fitted, as in: {error}" for error in errors[:1]),
            f"Best: {tuning.flags}",
            *([f"Next: `{tuning.command}`"] if style is Style.table else []),
        ],
        best=frozenset({(best, len(tuning.tuned))}),
    )
    _print(tuning, [table], style)


def inspection(found: "Inspection", style: Style) -> None:
    rows = [
        [name, *map(str, counts.values()), found.examples.get(name, "")]
        for name, counts in found.counts.items()
    ]
    notes = [f"Domains: {some(found.domains, 20)}"] * bool(found.domains)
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
    _print(found, [table], style)


def predictions(predictions: Sequence["Prediction"], style: Style) -> None:
    rows = []
    for each in predictions:
        for rank, candidate in enumerate(each.top, start=1):
            repeats = rank > 1 and style is Style.table
            unknown = "unknown" * each.unknown if style is Style.table else str(int(each.unknown))
            cells = [
                str(rank),
                candidate.label,
                f"{candidate.distance:.6g}",
                f"{candidate.confidence:.3f}",
            ]
            rows.append(["" if repeats else each.path, *cells, "" if repeats else unknown])
    table = Table(
        title="Nearest classes",
        header=["path", "rank", "label", "distance", "confidence", "unknown"],
        rows=rows,
        numeric=[False, True, False, True, True, False],
        notes=["Unknown: the image is like none of the classes, whatever its confidence."]
        * any(each.unknown for each in predictions),
    )
    _print(predictions, [table], style)


def lines(values: Iterable[object]) -> None:
    import json

    import msgspec

    for value in values:
        print(json.dumps(msgspec.to_builtins(value)), flush=True)


def additions(additions: Sequence["Added"], style: Style) -> None:
    tested, notes = sum(each.tested for each in additions), []
    if tested:
        accuracy = sum(each.tested * (each.accuracy or 0) for each in additions) / tested
        notes = [
            f"Expected accuracy: {accuracy:.0f}%, "
            f"by cross-validation on {counted(tested, 'new image')}"
            + (", which is too little to go by." if tested < FEW_TESTED else "."),
            "Photos that were taken together flatter that figure: "
            "check it with `fecam evaluate` on photos from another day.",
        ]
    shown = [
        Table(
            title="Images by class",
            header=["label", "added", "repeated", "total", "accuracy", "confused with"],
            rows=[
                [
                    *map(str, (each.label, each.added, each.repeated, each.total)),
                    percent(each.accuracy),
                    ", ".join(f"{name} ({n})" for name, n in list(each.confused_with.items())[:2]),
                ]
                for each in additions
            ],
            numeric=[False, True, True, True, True, False],
            notes=notes,
        )
    ]
    if rows := [[s.path, each.label, s.looks_like] for each in additions for s in each.suspects]:
        rest = [f"{len(rows) - MOST_SHOWN:,} more: --json lists all."] * (len(rows) > MOST_SHOWN)
        shown.append(
            Table(
                title="Images that look mislabelled",
                header=["path", "label", "looks like"],
                rows=rows[:MOST_SHOWN],
                numeric=[False] * 3,
                notes=[*rest, "Look at each. `fecam remove --label LABEL PATH` takes one out."],
            )
        )
    _print(additions, shown, style)


def status(status: "Status", style: Style) -> None:
    classes = [f"'{name}' ({status.images.get(name, '?')})" for name in status.classes]
    more = f" and {len(classes) - MOST_SHOWN:,} more" * (len(classes) > MOST_SHOWN)
    notes = [f"Classes (images): {', '.join(classes[:MOST_SHOWN])}{more}"] * bool(classes)
    states = {each.state for each in status.stages.values()}
    if status.next:
        photos = ", or `add FOLDER` for your own photos" * (states <= {"missing", "unused"})
        notes.append(f"Next: `{status.next}`{photos}")
    elif states <= {"current", "unused"}:
        notes.append("Everything is current.")
    if status.undo:
        notes.append(f"`undo` would take back {status.undo}.")
    table = Table(
        title=f"Run directory {status.run_dir}",
        header=["stage", "state", "detail"],
        rows=[[name, each.state, each.detail] for name, each in status.stages.items()],
        numeric=[False] * 3,
        notes=notes,
    )
    _print(status, [table], style)


def presets() -> None:
    from fecam_cli.presets import PRESETS

    figures = (
        f"{p.published[p.method]} {p.figure.removesuffix('_accuracy')}" for p in PRESETS.values()
    )
    rows = [[n, p.benchmark, f] for (n, p), f in zip(PRESETS.items(), figures, strict=True)]
    header = ["preset", "experiment", "published"]
    _for_people([Table(title="Presets", header=header, rows=rows, numeric=[False] * 3)])
