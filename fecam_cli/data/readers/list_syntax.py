"""The text of an image list, as people and spreadsheets write it, cut into a header and lines."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from fecam_cli.data.folders import IMAGE_SUFFIXES, LayoutError
from fecam_cli.data.readers.columns import NoLabelsError, named_columns
from fecam_cli.data.splits import SPLIT_NAMES

SEPARATORS = ",;\t|"
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
IMAGE_NAME = re.compile(rf"(?:{_SUFFIX})\b", re.IGNORECASE)
PLAIN_LINE = re.compile(rf"""["']?(.+?(?:{_SUFFIX}))["']?\s+(.+)""", re.IGNORECASE)
WORD = re.compile(r'"([^"]*)"|(\S+)')


class Line(NamedTuple):
    number: int
    cells: list[str]


def _json_cell(value: object) -> str:
    """Return a JSON value as a cell. A list is written as pandas does, and an empty one as ""."""
    if isinstance(value, list):
        return str([str(item) for item in value]) if value else ""
    return str(value)


def parse_json_lines(text: str) -> tuple[list[str], list[Line]]:
    """Return the keys of a JSON Lines text as a header, and each object's values as a line."""
    records = {}  # by line number
    for number, line in enumerate(io.StringIO(text), start=1):
        if not line.strip():
            continue
        try:
            items = json.loads(line).items()
        except (AttributeError, ValueError):
            raise LayoutError(f"line {number} is not one JSON object") from None
        records[number] = {key: _json_cell(value) for key, value in items if value is not None}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    lines = [Line(n, [record.get(key, "") for key in header]) for n, record in records.items()]
    return header, lines


def _split_at(text: str, separator: str) -> list[Line]:
    """Return the lines of the text as CSV with this separator; none if it is not that."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []


def _split_at_spaces(text: str) -> list[Line]:
    """Return the lines of a text whose cells are parted by spaces."""
    lines = enumerate(io.StringIO(text), start=1)
    return [Line(number, list(_cells_between_spaces(line.strip()))) for number, line in lines]


def _cells_between_spaces(line: str) -> Iterator[str]:
    """Yield the cells of a line that has spaces for separators.

    A path runs to its suffix, and a label to the name of a split, so both may hold spaces.
    """
    match = PLAIN_LINE.fullmatch(line)
    words = [quoted or bare for quoted, bare in WORD.findall(match[2] if match else line)]
    if match and all(map(str.isdecimal, words)):  # numbers are cells, and not one name
        yield match[1]
    elif match:
        ends = (i for i, word in enumerate(words) if i and word.lower() in SPLIT_NAMES)
        end = next(ends, len(words))
        yield from (match[1], " ".join(words[:end]))
        words = words[end:]
    yield from words


def _filled_cells(line: Line) -> list[str]:
    return [cell for cell in line.cells if cell]


@dataclass(frozen=True)
class Parser:
    """Cuts a list at the separator under which most lines are samples or a header."""

    is_image: Callable[[str], bool]  # whether a cell names one

    def parse(self, text: str) -> tuple[list[str], list[Line]]:
        """Return the header, if there is one, and the lines of samples after it."""
        readings = [_split_at(text, separator) for separator in SEPARATORS] + [
            _split_at_spaces(text)
        ]
        lines = max(readings, key=lambda lines: sum(map(self._is_sample_or_header, lines)))
        if not any(map(self._is_sample_or_header, lines)):
            raise NoLabelsError(
                "no line has both a label and an image's path, "
                "or the name of an image in its folder or in --data-dir"
            )
        header, lines = self._split_header([line for line in lines if any(line.cells)])
        return header, [
            each for each in lines if each.cells != header and not self._is_comment(each)
        ]

    def _split_header(self, lines: list[Line]) -> tuple[list[str], list[Line]]:
        """Return the header, or an empty one, and the lines after it and after any title."""
        top = list(takewhile(lambda each: not self._is_sample(each), lines))
        if headers := [line for line in top if self._is_sample_or_header(line)]:
            header = max(reversed(headers), key=lambda line: len(named_columns(line.cells)))
            return header.cells, lines[lines.index(header) + 1 :]
        body = lines[len(top) :]
        if not top:
            return [], body
        # A header in other words has a heading for each column, but for the row numbers of pandas.
        headings = len(_filled_cells(top[-1]))
        columns = headings if top[-1].cells[0] else headings + 1
        is_header = headings > 1 and columns >= len(_filled_cells(body[0]))
        return (top[-1].cells if is_header else []), body

    def _has_image(self, line: Line) -> bool:
        return any(map(self.is_image, line.cells))

    def _is_comment(self, line: Line) -> bool:
        """Return whether a line starts with "#", and that is not part of an image's name."""
        first = line.cells[0]
        return first.startswith("# ") or (first.startswith("#") and not self._has_image(line))

    def _is_sample(self, line: Line) -> bool:
        """Return whether a line has an image and at least one other cell."""
        return len(_filled_cells(line)) > 1 and self._has_image(line) and not self._is_comment(line)

    def _is_sample_or_header(self, line: Line) -> bool:
        """Return whether a line is a sample or a header, and so was cut at the right sign."""
        if self._has_image(line):
            return self._is_sample(line)
        return len(named_columns(_filled_cells(line))) >= max(2, len(_filled_cells(line)) / 4)
