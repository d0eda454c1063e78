"""The text of an image list, as people and spreadsheets write it, turned into rows."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from fecam_cli.data.folders import IMAGE_SUFFIXES, SPLIT_NAMES, LayoutError, is_image_name

SEPARATORS = ",;\t|"
HEADINGS = {  # in order of preference, without case, spaces and punctuation
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "labelname", "category", "target", "labels"),
    "split": ("split", "set", "subset", "partition"),
    "domain": ("domain", "session"),
}
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
PLAIN_LINE = re.compile(rf"""["']?(.+?(?:{_SUFFIX}))["']?\s+(.+)""", re.IGNORECASE)
WORD = re.compile(r'"([^"]*)"|(\S+)')


class Line(NamedTuple):
    number: int
    cells: list[str]


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None = None
    domain: str | None = None


def parse_rows(text: str) -> list[Row]:
    """The rows under any title and header. Each has a value in every column that is used."""
    readings = [_separated(text, separator) for separator in SEPARATORS] + [_plain(text)]
    lines = max(readings, key=lambda lines: sum(map(_is_telling, lines)))
    if not any(map(_is_telling, lines)):
        raise LayoutError("no line has both an image's path and a label")
    header, lines = _split_header([line for line in lines if any(line.cells)])
    body = [line for line in lines if line.cells != header and not _is_comment(line)]
    if not body:
        raise LayoutError("it has no rows under its header")
    columns = _columns(header, body)
    width = len(header) or max(columns.values()) + 1
    return [_row(line, columns, width) for line in body]


def _separated(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        return [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []


def _plain(text: str) -> list[Line]:
    lines = enumerate(io.StringIO(text, newline=None), start=1)
    return [Line(number, list(_plain_cells(line.strip()))) for number, line in lines]


def _plain_cells(line: str) -> Iterator[str]:
    """Cells between spaces. A path runs to its suffix and a label to the split, spaces and all."""
    match = PLAIN_LINE.fullmatch(line)
    words = [quoted or bare for quoted, bare in WORD.findall(match[2] if match else line)]
    if match:
        ends = (i for i, word in enumerate(words) if i and word.lower() in SPLIT_NAMES)
        end = next(ends, len(words))
        yield from (match[1], " ".join(words[:end]))
        words = words[end:]
    yield from words


def _split_header(lines: list[Line]) -> tuple[list[str], list[Line]]:
    """The header, if there is one, and the lines after it and after any title."""
    top = list(takewhile(lambda line: not (_has_image(line) and _is_telling(line)), lines))
    if headers := [line for line in top if _is_telling(line)]:
        header = max(reversed(headers), key=lambda line: len(_named_columns(line.cells)))
        return header.cells, lines[lines.index(header) + 1 :]
    body = lines[len(top) :]
    in_other_words = top and len(_filled(top[-1])) >= len(_filled(body[0]))
    return top[-1].cells if in_other_words else [], body


def _filled(line: Line) -> list[str]:
    return [cell for cell in line.cells if cell]


def _has_image(line: Line) -> bool:
    return any(map(is_image_name, line.cells))


def _is_comment(line: Line) -> bool:
    return line.cells[0].startswith("#") and (
        line.cells[0].startswith("# ") or not _has_image(line)
    )


def _is_telling(line: Line) -> bool:
    """Whether the line is a sample or a header, and so was cut at the right separator."""
    filled = _filled(line)
    if _has_image(line):
        return len(filled) > 1 and not _is_comment(line)
    return len(_named_columns(filled)) >= max(2, len(filled) / 4)


def _named_columns(header: list[str]) -> dict[str, int]:
    titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        role: titles.index(present[0])
        for role, headings in HEADINGS.items()
        if (present := [heading for heading in headings if heading in titles])
    }


def _columns(header: list[str], body: list[Line]) -> dict[str, int]:
    """The position of each column: by its heading, else by what it holds, else by its place."""
    columns, first = _named_columns(header), body[0].cells
    free = [i for i, cell in enumerate(first) if cell and i not in columns.values()]
    if "path" not in columns:
        columns["path"] = next((i for i in free if is_image_name(first[i])), 0)
    free = [i for i in free if i != columns["path"]]
    splits = [i for i in free if _holds_splits(i, body)]
    if "split" not in columns and splits and ("label" in columns or len(free) > 1):
        columns["split"] = splits[-1]
        free.remove(splits[-1])
    if "label" not in columns:
        after = [i for i in free if i > columns["path"]]
        if len(free) == 1:
            columns["label"] = free[0]
        elif len(free) == len(after) == 2 and not header:
            columns["label"], columns["domain"] = after
        else:
            raise LayoutError("cannot tell which column holds the label: head it with 'label'")
    return columns


def _holds_splits(column: int, body: list[Line]) -> bool:
    values = [line.cells[column].lower() for line in body if column < len(line.cells)]
    return 2 * sum(value in SPLIT_NAMES for value in values) > len(values)


def _row(line: Line, columns: dict[str, int], width: int) -> Row:
    if any(line.cells[width:]):
        raise LayoutError(f"line {line.number} has too many cells: quote those with a separator")
    cells = line.cells + [""] * width
    if missing := [role for role, column in columns.items() if not cells[column]]:
        raise LayoutError(f"line {line.number} has no {missing[0]}: fill it in, or delete the line")
    return Row(line.number, **{role: cells[column] for role, column in columns.items()})
