"""A table of text, and how it is written as CSV and Markdown."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fecam_cli.report.label_math import split_math

Value = str | int | float | None

MISSING = "–"


@dataclass(frozen=True)
class Table:
    """A table for any format. Cells are unescaped: whatever shows them uses `printable`."""

    title: str
    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]  # the right-aligned columns
    notes: list[str] = field(default_factory=list)
    records: list[dict[str, Value]] = field(default_factory=list)  # the rows as values, for CSV
    best: frozenset[tuple[int, int]] = frozenset()  # the cells to set in bold, by row and column
    groups: list[tuple[str, int]] = field(default_factory=list)  # a heading over so many columns
    has_labels: bool = False  # its first column and its groups may hold mathematics

    @property
    def group_of_column(self) -> list[str]:
        """The heading above each column's own, or "" if it has none."""
        return [name for name, width in self.groups for _ in range(width)] or [""] * len(
            self.header
        )


# Controls, line separators and direction overrides; then what UTF-8 or XML cannot hold, such as
# the surrogates that stand for undecodable bytes in a file's name.
_HIDDEN = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Return the text with an escape for each character that could hide or reorder it."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def _csv_cell(value: Value) -> Value:
    """Return a value as it is written in CSV, where no spreadsheet takes it for a formula."""
    if isinstance(value, float):
        return f"{value:z.4f}"
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_number = re.fullmatch(r"-\d+(\.\d+)?(e[-+]?\d+)?", text)
    # A spreadsheet runs a cell that starts with one of these signs, unless a quote comes first.
    return f"'{text}" if re.match(r"\s*[-+=@]", text) and not is_number else text


def _csv_rows(table: Table) -> list[Sequence[Value]]:
    """Return the header and the rows as values, with None where a number is missing."""
    if table.records:
        return [list(table.records[0]), *(list(record.values()) for record in table.records)]
    rows: list[Sequence[Value]] = [table.header]
    for row in table.rows:
        cells = zip(row, table.numeric, strict=True)
        rows.append([None if is_number and cell == MISSING else cell for cell, is_number in cells])
    return rows


def to_csv(tables: Sequence[Table]) -> str:
    """Return the first table as CSV. A second header would break the programs that read it."""
    if not tables:
        return ""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in _csv_rows(tables[0]):
        writer.writerow(_csv_cell(value) for value in row)
    return text.getvalue()


def with_math(label: str, escape: Callable[[str], str]) -> str:
    """Escape a label, but for its formulas."""
    parts = split_math(label)
    return "".join(part if index % 2 else escape(part) for index, part in enumerate(parts))


def aligned(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the header and the rows, escaped and padded so that the source lines up.

    `bold` is a %-format for the best cells.
    """
    rows = [[escape(cell) for cell in row] for row in (table.header, *table.rows)]
    for cells, (label, *_) in zip(rows[1:], table.rows, strict=True):
        if table.has_labels and len(split_math(label)) > 1:
            cells[0] = with_math(label, escape)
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


def markdown_text(text: str) -> str:
    """Escape all that Markdown would take for markup or turn into a link."""
    return re.sub(r"[\\`*_\[\]<>|&~$#@]|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def to_markdown(table: Table) -> str:
    """Return the table as Markdown, with its title as a heading and its notes below."""
    pairs = zip(table.group_of_column, table.header, strict=True)
    table = replace(table, header=[f"{group}: {own}" if group else own for group, own in pairs])
    header, *rows = aligned(table, markdown_text, "**%s**")
    rule = [
        "-" * (len(cell) - 1) + (":" if number else "-")
        for cell, number in zip(header, table.numeric, strict=True)
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    title = [f"### {markdown_text(table.title)}"] if table.title else []
    return "\n\n".join([*title, grid, *map(markdown_text, table.notes)]) + "\n"
