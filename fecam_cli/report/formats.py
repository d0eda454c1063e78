"""A table of text, and how it is written as CSV and Markdown."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Value = str | int | float | None

MISSING = "–"


@dataclass(frozen=True)
class Table:
    """Cells are plain, unescaped text: whatever shows them passes them through `printable`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]  # the right-aligned columns
    notes: list[str] = field(default_factory=list)
    records: list[dict[str, Value]] = field(default_factory=list)  # the rows as values, for CSV
    best: frozenset[tuple[int, int]] = frozenset()  # the cells to set in bold, by row and column


# Controls, line separators and direction overrides; then what UTF-8 or XML cannot hold, such as
# the surrogates that stand for undecodable bytes in a file's name.
_HIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with each character that could move, hide or reorder it spelt as an escape."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def _csv_cell(value: Value) -> Value:
    if isinstance(value, float):
        return f"{value:z.4f}"
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_number = re.fullmatch(r"-\d+(\.\d+)?(e[-+]?\d+)?", text)
    # A spreadsheet runs a cell that starts with one of these signs, unless a quote comes first.
    return f"'{text}" if re.match(r"\s*[-+=@]", text) and not is_number else text


def _values(table: Table) -> list[Sequence[Value]]:
    """The header and the rows, with `None` where a number is missing."""
    if table.records:
        return [list(table.records[0]), *(list(record.values()) for record in table.records)]
    rows = (zip(row, table.numeric, strict=True) for row in table.rows)
    return [
        table.header,
        *([None if number and cell == MISSING else cell for cell, number in row] for row in rows),
    ]


def to_csv(tables: Sequence[Table]) -> str:
    """Only the first table, as a second header would break any program that reads the file."""
    text = io.StringIO()
    for table in tables[:1]:
        csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, r) for r in _values(table))
    return text.getvalue()


def aligned(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """The header and the rows, escaped, and padded so that the source reads as a table too."""
    rows = [[escape(cell) for cell in row] for row in (table.header, *table.rows)]
    for row, column in table.best:
        rows[row + 1][column] = bold % rows[row + 1][column]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.rjust(width) if number else cell.ljust(width)
            for cell, width, number in zip(row, widths, table.numeric, strict=True)
        ]
        for row in rows
    ]


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def to_markdown(table: Table) -> str:
    header, *rows = aligned(table, _markdown_text, "**%s**")
    rule = [
        "-" * (len(cell) - 1) + (":" if number else "-")
        for cell, number in zip(header, table.numeric, strict=True)
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    title = [f"### {_markdown_text(table.title)}"] if table.title else []
    return "\n\n".join([*title, grid, *map(_markdown_text, table.notes)]) + "\n"
