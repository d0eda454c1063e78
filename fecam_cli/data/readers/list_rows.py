"""From the lines of an image list to rows: each with a path, a label, a split and a domain."""

import re
from collections.abc import Callable
from typing import NamedTuple

from fecam_cli.data.folders import LayoutError, is_image_name
from fecam_cli.data.readers.cells import OFF, ON, is_about_splits, label_text, split_of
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


def _column_values(column: int, body: list[Line]) -> list[str]:
    """Return the cells of one column, from the lines that are long enough to have it."""
    return [line.cells[column] for line in body if column < len(line.cells)]


def _holds_splits(column: int, body: list[Line]) -> bool:
    """Return whether most cells of a column are the names of splits."""
    values = _column_values(column, body)
    return 2 * sum(value.lower() in SPLIT_NAMES for value in values) > len(values)


def _is_one_hot(columns: list[int], body: list[Line]) -> bool:
    """Return whether these columns hold only yes and no, with one yes on each line."""
    for line in body:
        cells = [line.cells[i].lower() for i in columns if i < len(line.cells)]
        if not set(cells) <= ON | OFF or sum(cell in ON for cell in cells) != 1:
            return False
    return True


def _say_the_same(columns: list[int], body: list[Line]) -> bool:
    """Return whether these columns divide the lines alike, as a class's number and its name do."""
    values = [_column_values(column, body) for column in columns]
    kinds = len(set(zip(*values, strict=False)))
    return 1 < kinds < len(body) and all(len(set(own)) == kinds for own in values)


def _image_column(
    header: list[str], body: list[Line], free: list[int], is_image: Callable[[str], bool]
) -> int:
    """Return which of the `free` columns names the images.

    Among columns of numbers that could all be ids, it is the one with the fewest repeats.
    """
    if named := [i for i in free if any(map(is_image_name, _column_values(i, body[:1])))]:
        return named[0]
    counts = {i: len(set(filter(is_image, _column_values(i, body)))) for i in free}
    best = [i for i in free if counts[i] == max(counts.values())]
    if header and len(best) > 1:
        return header.index(choose_column("image", [header[i] for i in best], None))
    return next(iter(best), 0)


def _columns_by_name(header: list[str], settings: Settings) -> dict[str, int]:
    """Return the positions of the columns that a flag names, or else their heading, by role."""
    asked = {"image": settings.image_column, "label": settings.label_column}
    flagged = {
        role: header.index(choose_column(role, header, name))
        for role, name in asked.items()
        if name
    }
    headed = {role: i for role, i in named_columns(header).items() if i not in flagged.values()}
    return headed | flagged


def _free_columns(header: list[str], body: list[Line], columns: dict[str, int]) -> list[int]:
    """Return the columns that have values but no role yet, without pandas's row numbers."""
    filled = [i for i in range(len(header)) if any(_column_values(i, body))]
    filled = filled or [i for i, cell in enumerate(body[0].cells) if cell]
    free = [i for i in filled if i not in columns.values()]
    if len(free) + len(columns) <= 2:  # both are needed, whatever their headings
        return free
    return [i for i in free if i >= len(header) or not ROW_NUMBERS.fullmatch(header[i])]


def _columns(
    header: list[str], body: list[Line], settings: Settings, is_image: Callable[[str], bool]
) -> tuple[dict[str, int], list[int]]:
    """Return the position of each role's column, and any one-hot columns that give the label.

    A role goes by a flag, else by the heading, else by what a column holds, else by its place.
    """
    columns = _columns_by_name(header, settings)
    free = _free_columns(header, body, columns)
    split = columns.get("split")
    if split is not None and not is_about_splits(header[split], _column_values(split, body)):
        del columns["split"]
    if "image" not in columns:
        columns["image"] = _image_column(header, body, free, is_image)
    free = [i for i in free if i != columns["image"]]
    splits = [i for i in free if _holds_splits(i, body)]
    if "split" not in columns and splits and ("label" in columns or len(free) > 1):
        columns["split"] = splits[-1]
        free.remove(splits[-1])

    if "label" in columns:
        # Among columns for each class, one may be of a class called target or label.
        one_hot = sorted([columns["label"], *free])
        if not settings.label_column and len(free) > 1 and _is_one_hot(one_hot, body):
            del columns["label"]
            return columns, one_hot
        return columns, []
    if len(free) == 1:
        return {"label": free[0]} | columns, []
    if not header:
        if len(free) != 2 or free[0] < columns["image"] or _say_the_same(free, body):
            raise LayoutError("cannot tell which column holds the label", "head it with 'label'")
        return columns | {"label": free[0], "domain": free[1]}, []
    rest = [i for i, name in enumerate(header) if i not in columns.values() and name]
    cells = (cell.lower() for i in rest for cell in _column_values(i, body))
    if len(rest) > 1 and all(cell in ON | OFF for cell in cells):
        return columns, rest
    label = choose_column("label", [header[i] for i in rest], None)
    return columns | {"label": header.index(label)}, []


def to_rows(
    header: list[str], body: list[Line], settings: Settings, is_image: Callable[[str], bool]
) -> tuple[list[Row], str | None]:
    """Return the lines as rows, and the heading of the labels' column if it has one."""
    if not body:
        raise LayoutError("it has no rows under its header")
    column_flags = settings.only(*COLUMNS).as_flags()
    if column_flags and not header:
        raise NoLabelsError(f"it has no header for {column_flags} to refer to", "add one")
    columns, one_hot = _columns(header, body, settings, is_image)
    width = len(header) or max(columns.values()) + 1
    if not (one_hot or any(_column_values(columns["label"], body))):
        raise NoLabelsError("its column of labels is empty")

    def row(line: Line) -> Row:
        """Return one line as a row. It must have a value in every column that is used."""
        if any(line.cells[width:]):
            raise LayoutError(
                f"line {line.number} has too many cells", "quote those with a separator"
            )
        cells = line.cells + [""] * width
        values = {role: cells[column] for role, column in columns.items()}
        texts = {role: label_text(value) for role, value in values.items()}
        if missing := [role for role, text in texts.items() if not text]:
            raise LayoutError(
                f"line {line.number} has no {missing[0]}", "fill it in, or delete the line"
            )
        split = values.get("split")
        if split:
            heading = header[columns["split"]] if header else ""
            split = split_of(split, f"line {line.number}", heading)
        marked = [header[i] for i in one_hot if cells[i].lower() in ON and header[i] != UNLABELLED]
        if len(marked) > 1:
            raise LayoutError(f"line {line.number} marks several classes", "an image can have one")
        label = label_text("".join(marked)) if one_hot else texts["label"]
        return Row(line.number, values["image"], label, split, texts.get("domain"))

    label_heading = header[columns["label"]] if header and not one_hot else None
    return [row(line) for line in body], label_heading
