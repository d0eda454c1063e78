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


def _cell(value: object) -> str:
    return str(list(map(str, value)) or "") if isinstance(value, list) else str(value)


def parse_json_lines(text: str) -> tuple[list[str], list[Line]]:
    """The keys, and the values on each line."""
    records = {}
    for number, line in enumerate(io.StringIO(text), start=1):
        try:
            if line.strip():
                records[number] = json.loads(line).items()
        except (AttributeError, ValueError):
            raise LayoutError(f"line {number} is not one JSON object") from None
    plain = {n: {k: _cell(v) for k, v in r if v is not None} for n, r in records.items()}
    header = list(dict.fromkeys(key for record in plain.values() for key in record))
    return header, [Line(n, [record.get(key, "") for key in header]) for n, record in plain.items()]


def _separated(text: str, separator: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []


def _plain(text: str) -> list[Line]:
    lines = enumerate(io.StringIO(text), start=1)
    return [Line(number, list(_plain_cells(line.strip()))) for number, line in lines]


def _plain_cells(line: str) -> Iterator[str]:
    """Cells between spaces. A path runs to its suffix and a label to the split, spaces and all."""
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


def _filled(line: Line) -> list[str]:
    return [cell for cell in line.cells if cell]


@dataclass(frozen=True)
class Parser:
    is_image: Callable[[str], bool]  # whether a cell names one

    def parse(self, text: str) -> tuple[list[str], list[Line]]:
        """The header, if there is one, and the lines after it and after any title."""
        readings = [_separated(text, separator) for separator in SEPARATORS] + [_plain(text)]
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
        top = list(takewhile(lambda each: not self._is_sample(each), lines))
        if headers := [line for line in top if self._is_sample_or_header(line)]:
            header = max(reversed(headers), key=lambda line: len(named_columns(line.cells)))
            return header.cells, lines[lines.index(header) + 1 :]
        body = lines[len(top) :]
        # A header in other words has a heading for each column, but for the row numbers of pandas.
        is_full = top and len(_filled(top[-1])) + (not top[-1].cells[0]) >= len(_filled(body[0]))
        return top[-1].cells if is_full and len(_filled(top[-1])) > 1 else [], body

    def _has_image(self, line: Line) -> bool:
        return any(map(self.is_image, line.cells))

    def _is_comment(self, line: Line) -> bool:
        first = line.cells[0]
        return first.startswith("# ") or (first.startswith("#") and not self._has_image(line))

    def _is_sample(self, line: Line) -> bool:
        return len(_filled(line)) > 1 and self._has_image(line) and not self._is_comment(line)

    def _is_sample_or_header(self, line: Line) -> bool:
        """Whether the line is a sample or a header, and so was cut at the right separator."""
        if self._has_image(line):
            return self._is_sample(line)
        return len(named_columns(_filled(line))) >= max(2, len(_filled(line)) / 4)
