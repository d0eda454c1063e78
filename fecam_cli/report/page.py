"""The report: one HTML file that needs no script and no other file."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from fecam_cli.errors import counted
from fecam_cli.report.comparisons import comparison_table
from fecam_cli.report.figures import encode
from fecam_cli.report.formats import Table, printable
from fecam_cli.report.gallery import confusion_matrix
from fecam_cli.report.measures import measures_of, name_of, percent
from fecam_cli.report.results import Result
from fecam_cli.report.tables import (
    classes_table,
    confusions_table,
    coverage_table,
    steps_table,
    summary_table,
)

_HEADINGS = {
    "accuracy": "Accuracy over the steps",
    "task-matrix": "Accuracy on each task",
    "singular-values": "Singular values",
    "tsne": "Classes in feature space",
}


class _Picture(NamedTuple):
    heading: str
    caption: str
    source: str


def _picture(stem: str, figure: Figure) -> _Picture:
    """Return a figure as the page shows it: an SVG in a data URL, with heading and caption."""
    # As images, figures share no ids or styles with each other or with the page.
    source = "data:image/svg+xml;base64," + b64encode(encode(figure, "svg")).decode()
    return _Picture(_HEADINGS.get(stem, stem), str(figure.get_label()), source)


def _facts(result: Result) -> dict[str, str]:
    """Return what was measured, by name, for the head of the page."""
    last = result.steps[-1]
    if result.is_of_folder:
        facts = {
            "Images": result.dataset,
            "Network": result.backbone,
            "Taught": counted(last.classes, "class"),
            "Tested on": counted(last.test_samples, "image"),
        }
    else:
        tasks = counted(len(result.steps), "task")
        facts = {
            "Data": result.dataset,
            "Backbone": result.backbone,
            "Protocol": f"{counted(last.classes, 'class')} in {tasks}",
            "Tested on": counted(last.test_samples, "sample"),
        }
    return {name: fact for name, fact in facts.items() if fact}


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


def _visible(value: object) -> object:
    """Return a value that the template prints, with escapes for any hidden characters."""
    # A subclass of str is markup that the template made, and whose parts have been through here.
    return printable(value) if type(value) is str else value


def render_page(
    results: Sequence[Result],
    title: str,
    figures: dict[str, Figure],
    thumbnails: Sequence[str] = (),
) -> str:
    """Return the HTML page of one result, or of a comparison of several on the same features.

    `thumbnails` show the first of its mistakes.
    """
    environment = Environment(
        loader=PackageLoader("fecam_cli.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(counted=counted, name_of=name_of, percent=percent)
    first = results[0]
    comparison = None
    if len(results) > 1:
        comparison = comparison_table(results, "Accuracy of each classifier")
    return environment.get_template("page.html").render(
        title=title,
        results=results,
        first=first,
        facts=_facts(first),
        measures=measures_of(first),
        notes=summary_table(first).notes,
        steps=steps_table(first),
        confusions=confusions_table(first),
        classes=classes_table(first) if first.is_of_folder else None,
        coverage=coverage_table(first) if first.coverage else None,
        matrix=confusion_matrix(first),
        gallery=list(zip(first.mistakes, thumbnails, strict=False)),
        comparison=comparison,
        other_methods=_other_methods(results),
        pictures={stem: _picture(stem, figure) for stem, figure in figures.items()},
        settings=_as_typed(first.settings),
        commands=list(dict.fromkeys(line for result in results for line in result.commands)),
    )
