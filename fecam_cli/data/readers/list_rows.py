"""From the lines of an image list to rows: each with a path, a label, a split and a domain."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fecam_cli.data.folders import LayoutError, is_image_name
from fecam_cli.data.readers.cells import OFF, ON, label_text, split_of
from fecam_cli.data.readers.columns import NoLabelsError, choose_column, named_columns
from fecam_cli.data.readers.list_syntax import Line
from fecam_cli.data.splits import SPLIT_NAMES
from fecam_cli.settings import COLUMNS, Settings

ROW_NUMBERS = re.compile(r"|Unnamed: \d+|index")  # their heading, as pandas writes it
UNLABELLED = "Unlabeled"  # Roboflow's column for images with no class


class Row(NamedTuple):
    line: int
    image: str
    label: str
    split: str | None = None
    domain: str | None = None


def _values(column: int, body: list[Line]) -> list[str]:
    return [line.cells[column] for line in body if column < len(line.cells)]


def _mostly(column: int, body: list[Line], holds: Callable[[str], bool]) -> bool:
    values = _values(column, body)
    return 2 * sum(map(holds, values)) > len(values)


def _image_column(
    header: list[str], body: list[Line], free: list[int], is_image: Callable[[str], bool]
) -> int:
    """The column of image names. Of numbers that could all be ids, that with the fewest repeats."""
    if named := [i for i in free if any(map(is_image_name, _values(i, body[:1])))]:
        return named[0]
    counts = {i: len(set(filter(is_image, _values(i, body)))) for i in free}
    best = [i for i in free if counts[i] == max(counts.values())]
    if header and len(best) > 1:
        return header.index(choose_column("image", [header[i] for i in best], None))
    return next(iter(best), 0)


def _columns(
    header: list[str], body: list[Line], settings: Settings, is_image: Callable[[str], bool]
) -> tuple[dict[str, int], list[int]]:
    """Each column's position: by a flag, else its heading, else what it holds, else its place.

    The second value is the columns of a label that has one for each class.
    """
    asked = {"image": settings.image_column, "label": settings.label_column}
    typed = {r: header.index(choose_column(r, header, name)) for r, name in asked.items() if name}
    columns = {r: i for r, i in named_columns(header).items() if i not in typed.values()} | typed
    filled = [i for i in range(len(header)) if any(_values(i, body))]
    filled = filled or [i for i, cell in enumerate(body[0].cells) if cell]
    free = [i for i in filled if i not in columns.values()]
    if len(free) + len(columns) > 2:
        free = [i for i in free if not (header[i:] and ROW_NUMBERS.fullmatch(header[i]))]
    if "image" not in columns:
        columns["image"] = _image_column(header, body, free, is_image)
    free = [i for i in free if i != columns["image"]]
    splits = [i for i in free if _mostly(i, body, lambda cell: cell.lower() in SPLIT_NAMES)]
    if "split" not in columns and splits and ("label" in columns or len(free) > 1):
        columns["split"] = splits[-1]
        free.remove(splits[-1])
    if "label" in columns and not settings.label_column and len(free) > 1:
        # Among columns for each class, one may be of a class called target or label.
        marks = sorted([columns["label"], *free])
        on = ([line.cells[i].lower() for i in marks if i < len(line.cells)] for line in body)
        if all({*cells} <= ON | OFF and sum(c in ON for c in cells) == 1 for cells in on):
            return {role: i for role, i in columns.items() if role != "label"}, marks
    if "label" in columns or len(free) == 1:
        return {"label": next(iter(free), 0)} | columns, []
    if not header:
        if len(free) != 2 or free[0] < columns["image"]:
            raise LayoutError("cannot tell which column holds the label: head it with 'label'")
        return columns | {"label": free[0], "domain": free[1]}, []
    rest = [i for i, name in enumerate(header) if i not in columns.values() and name]
    if rest[1:] and all(cell.lower() in ON | OFF for i in rest for cell in _values(i, body)):
        return columns, rest
    label = choose_column("label", [header[i] for i in rest], None)
    return columns | {"label": header.index(label)}, []


def to_rows(
    header: list[str], body: list[Line], settings: Settings, is_image: Callable[[str], bool]
) -> tuple[list[Row], str | None]:
    """The rows, which have a value in every column that is used, and the labels' heading."""
    if not body:
        raise LayoutError("it has no rows under its header")
    if not header and (typed := settings.only(*COLUMNS).as_flags()):
        raise NoLabelsError(f"it has no header for {typed} to refer to: add one")
    columns, one_hot = _columns(header, body, settings, is_image)
    width = len(header) or max(columns.values()) + 1
    if not (one_hot or any(_values(columns["label"], body))):
        raise NoLabelsError("its column of labels is empty")

    def row(line: Line) -> Row:
        if any(line.cells[width:]):
            raise LayoutError(
                f"line {line.number} has too many cells: quote those with a separator"
            )
        cells = line.cells + [""] * width
        values = {role: cells[column] for role, column in columns.items()}
        texts = {role: label_text(value) for role, value in values.items()}
        if missing := [role for role, text in texts.items() if not text]:
            raise LayoutError(
                f"line {line.number} has no {missing[0]}: fill it in, or delete the line"
            )
        split = values.get("split")
        if split:
            heading = header[columns["split"]] if header else ""
            split = split_of(split, f"line {line.number}", heading)
        marked = [header[i] for i in one_hot if cells[i].lower() in ON and header[i] != UNLABELLED]
        if len(marked) > 1:
            raise LayoutError(f"line {line.number} marks several classes: an image can have one")
        label = label_text("".join(marked)) if one_hot else texts["label"]
        return Row(line.number, values["image"], label, split, texts.get("domain"))

    return list(map(row, body)), header[columns["label"]] if header and not one_hot else None
