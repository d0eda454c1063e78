"""The contact sheet of `sort`: one HTML file with pictures from each folder."""

from collections.abc import Sequence
from typing import NamedTuple

from fecam_cli.report.templating import templates

MOST_PICTURES, FOR_A_FOLDER = 2400, (4, 96)  # on the page; the fewest and the most of one folder


class Picture(NamedTuple):
    source: str  # a data URL
    name: str
    label: str | None
    confidence: float | None


class Section(NamedTuple):
    folder: str
    size: int
    pictures: list[Picture]


def rows_to_show(size: int, folders: int) -> list[int]:
    """Return which of a folder's photos get a picture: all, or some from the first to the last."""
    fewest, most = FOR_A_FOLDER
    shown = min(max(MOST_PICTURES // folders, fewest), most, size)
    return [k * (size - 1) // max(shown - 1, 1) for k in range(shown)]


def render_sheet(
    title: str, new: Sequence[Section], unsure: Sequence[Section], classes: Sequence[Section]
) -> str:
    """Return the page, which begins with the folders that need a person."""
    template = templates().get_template("sheet.html")
    return template.render(title=title, new=new, unsure=unsure, classes=classes)
