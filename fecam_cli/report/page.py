"""The report: one HTML file that needs no script and no other file."""

import json
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from fecam_cli.errors import counted
from fecam_cli.report.comparisons import comparison_table, winners
from fecam_cli.report.figures import encode
from fecam_cli.report.formats import Table
from fecam_cli.report.gallery import confusion_matrix
from fecam_cli.report.measures import AVERAGE, LAST, Measure, measures_of, name_of, percent
from fecam_cli.report.notes import copies_note
from fecam_cli.report.results import Result
from fecam_cli.report.tables import (
    classes_table,
    confusions_table,
    coverage_table,
    steps_table,
    summary_table,
)
from fecam_cli.report.templating import templates

_HEADINGS = {
    "accuracy": "Accuracy over the steps",
    "task-matrix": "Accuracy on each task",
    "singular-values": "Singular values",
    "tsne": "Classes in feature space",
}
LONGEST_WORD = 18  # characters; a longer one may not fit on a phone's line, and so may break


class _Warning(NamedTuple):
    text: str
    details: list[str]  # such as the files that were skipped
    rows: list[str]  # the classifiers that it is about, unless it is about all


class _Picture(NamedTuple):
    heading: str
    caption: str
    source: str


def _picture(stem: str, figure: Figure) -> _Picture:
    """Return a figure as the page shows it: an SVG in a data URL, with heading and caption."""
    # As images, figures share no ids or styles with each other or with the page.
    source = "data:image/svg+xml;base64," + b64encode(encode(figure, "svg")).decode()
    return _Picture(_HEADINGS.get(stem, stem), str(figure.get_label()), source)


def _facts(results: Sequence[Result]) -> dict[str, str]:
    """Return what was measured, by name, for the head of the page."""
    result = results[0]
    last = result.steps[-1]
    if result.is_of_folder:
        facts = {
            "Images": result.dataset,
            "Network": result.backbone,
            "Taught": counted(last.classes, "class"),
            "Tested on": counted(last.test_samples, "image"),
        }
        if result.unknowns and result.unknowns.foreign_images:
            facts["Tested on"] += f", and {result.unknowns.foreign_images:,} of other classes"
    else:
        tasks = counted(len(result.steps), "task")
        facts = {
            "Data": result.dataset,
            "Backbone": "; ".join(dict.fromkeys(each.backbone for each in results)),
            "Protocol": f"{counted(last.classes, 'class')} in {tasks}",
            "Tested on": counted(last.test_samples, "sample"),
        }
    return {name: fact for name, fact in facts.items() if fact}


def _warnings(results: Sequence[Result]) -> list[_Warning]:
    """Return each warning of the results once, as a sentence."""
    rows_of = defaultdict(list)
    for result in results:
        copies = [copies_note(result)] if result.copies else []
        for message in (*copies, *result.warnings):
            rows_of[message].append(name_of(result))
    warnings = []
    for message, rows in rows_of.items():
        text, *details = message.split("\n  ")
        if re.match(r"[a-z]+ ", text):  # a path or a flag keeps its spelling
            text = text[0].upper() + text[1:]
        if not text.endswith((".", ":", "?")):
            text += "."
        warnings.append(_Warning(text, details, rows if len(rows) < len(results) else []))
    return warnings


def _without_copies(table: Table, results: Sequence[Result]) -> Table:
    """Return the table less its notes on copied images, which the page has among the warnings."""
    copies = [copies_note(result) for result in results if result.copies]
    return replace(table, notes=[note for note in table.notes if note not in copies])


def _best(results: Sequence[Result]) -> dict[Measure, list[int]]:
    """Return the rows with the best average accuracy and the best last one, where any compete."""
    rows_of = {measure: winners(results, measure) for measure in (AVERAGE, LAST)}
    return {measure: rows for measure, rows in rows_of.items() if rows}


def _tags(best: Mapping[Measure, Sequence[int]]) -> dict[int, str]:
    """Return the word beside each best row: "best", or what it is best in."""
    tags = {}
    for measure, rows in best.items():
        for row in rows:
            is_best_in_all = all(row in others for others in best.values())
            tags[row] = "best" if is_best_in_all else f"best {measure.short.lower()}"
    return tags


def _commands(results: Sequence[Result], flags: Sequence[str]) -> list[str]:
    """Return the shell lines that make all the results, with these flags on the last one."""
    # The line of a method that trains its network also makes the features for the other rows.
    chosen = next((result for result in results if result.trains_network), results[0])
    if not chosen.commands:
        return []
    *earlier, last = chosen.commands
    missing = [flag for flag in flags if flag not in last.split()]
    return [*earlier, " ".join([last, *missing])]


def _shared_settings(results: Sequence[Result]) -> dict[str, Any]:
    """Return the settings that are the same in all the results, with the seeds of a mean."""
    shared = {
        name: value
        for name, value in results[0].settings.items()
        if all(result.settings.get(name) == value for result in results)
    }
    if spread := results[0].spread:
        shared |= {"seed": None, "seeds": ", ".join(map(str, spread.seeds))}
    return shared


def _pieces(name: str) -> list[str]:
    """Split a name after each slash and underscore, where a line may break as at a space."""
    return re.split(r"(?<=[/_])(?=[^/_])", name)


def _has_long_word(name: str) -> bool:
    return max(map(len, re.split(r"[-/_ ]", name))) > LONGEST_WORD


def _other_methods(results: Sequence[Result]) -> list[Table]:
    """Return a table for each benchmark, of the paper's figures for its other methods."""
    papers = {each.published.benchmark: each.published for each in results if each.published}
    context = "Context only: this run's backbone, data or protocol is not the paper's."
    return [
        Table(
            title=f"As published for {paper.benchmark}",
            header=["Method", "Accuracy (%)"],
            rows=[[name, percent(figure)] for name, figure in paper.others.items()],
            numeric=[False, True],
            notes=[] if paper.comparable else [context],
        )
        for paper in papers.values()
        if paper.others
    ]


def _as_typed(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that have a value as text, with switches as `true` and `false`."""
    return {
        name: json.dumps(value) if isinstance(value, bool) else str(value)
        for name, value in settings.items()
        if value is not None
    }


def render_page(
    results: Sequence[Result],
    title: str,
    figures: dict[str, Figure],
    thumbnails: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
) -> str:
    """Return the HTML page of one result, or of a comparison of several on the same features.

    `thumbnails` has the pictures of some wrong answers, by path. `flags` are those that the
    results' last command needs in order to draw this page.
    """
    environment = templates()
    environment.filters.update(name_of=name_of, percent=percent, pieces=_pieces)
    environment.tests.update(long_word=_has_long_word)
    first, best = results[0], _best(results)
    comparison = None
    if len(results) > 1:
        table = comparison_table(results, "Accuracy of each classifier")
        comparison = _without_copies(table, results)
    return environment.get_template("page.html").render(
        title=title,
        results=results,
        first=first,
        facts=_facts(results),
        warnings=_warnings(results),
        measures=measures_of(first),
        notes=_without_copies(summary_table(first), results).notes,
        steps=steps_table(first),
        confusions=confusions_table(first),
        classes=classes_table(first) if first.is_of_folder else None,
        coverage=coverage_table(first) if first.coverage else None,
        matrix=confusion_matrix(first),
        thumbnails=thumbnails or {},
        comparison=comparison,
        best=best,
        tags=_tags(best),
        other_methods=_other_methods(results),
        pictures={stem: _picture(stem, figure) for stem, figure in figures.items()},
        settings=_as_typed(_shared_settings(results)),
        commands=_commands(results, flags),
    )
