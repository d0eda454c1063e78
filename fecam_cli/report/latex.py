"""A table as LaTeX. It needs booktabs, and with graphicx it shrinks to the width of the text."""

import math
import re
from dataclasses import replace
from itertools import groupby

from fecam_cli.report.formats import MISSING, Table, aligned, printable, with_math

LONGEST_CELL = 30  # characters on one line
MOST_COLUMNS = 16  # side by side; more would shrink until nobody could read them

_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, these would be read as arguments of the line break before it.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "†": r"$^\dagger$",
        "γ": r"$\gamma$",
        "λ": r"$\lambda$",
        MISSING: "--",
    }
)
# pdfLaTeX stops at any other letter, so only the engines that know Unicode are shown one.
_FOREIGN = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčŁłŃńŘřŚśŠšŹ-ž]+")


def _foreign_letters(found: re.Match[str]) -> str:
    """Return LaTeX that sets these letters, or their code points if the engine is pdfLaTeX."""
    codes = " ".join(f"U+{ord(sign):04X}" for sign in found[0])
    return rf"\ifdefined\Umathcode {found[0]}\else {codes}\fi{{}}"


def _escape(text: str) -> str:
    """Return LaTeX that sets the text as it is."""
    # Two hyphens in a name must not join into a dash, and one before a number is a minus.
    escaped = "-{}".join(part.translate(_SIGNS) for part in re.split("-(?=-)", printable(text)))
    return _FOREIGN.sub(_foreign_letters, re.sub(r"^-(?=\d)", "$-$", escaped))


def _breakable(text: str) -> str:
    """Escape the text, and allow line breaks inside long words such as paths."""
    pieces = re.sub(r"\S{12}(?=\S{6})", "\\g<0>\0", printable(text)).split("\0")
    return r"\allowbreak{}".join(map(_escape, pieces))


def _length(text: str) -> int:
    """Return the most characters that any engine sets for the text."""
    plain = printable(text).translate(dict.fromkeys(_SIGNS, "x"))
    return len(_FOREIGN.sub(lambda found: "U+XXXXX " * len(found[0]), plain))


def _cell(text: str) -> str:
    """Return the LaTeX of a cell, as a paragraph if it is too long for one line."""
    if _length(text) <= LONGEST_CELL:
        return _escape(text)
    return rf"\parbox[t]{{{LONGEST_CELL // 2}em}}{{\raggedright {_breakable(text)}\strut}}"


def _with_columns(table: Table, columns: list[int]) -> Table:
    """Return a copy of the table that has only these columns."""
    above = [table.group_of_column[k] for k in columns]
    return replace(
        table,
        header=[table.header[k] for k in columns],
        rows=[[row[k] for k in columns] for row in table.rows],
        numeric=[table.numeric[k] for k in columns],
        groups=[(name, len(list(same))) for name, same in groupby(above)] if any(above) else [],
        best=frozenset((row, columns.index(k)) for row, k in table.best if k in columns),
    )


def _bands(table: Table) -> list[Table]:
    """Cut a table with too many columns into equal bands, each of which repeats the first."""
    if len(table.header) <= MOST_COLUMNS:
        return [table]
    others = list(range(1, len(table.header)))
    count = math.ceil(len(others) / (MOST_COLUMNS - 1))
    size = math.ceil(len(others) / count)
    return [_with_columns(table, [0, *others[k : k + size]]) for k in range(0, len(others), size)]


def _group_lines(table: Table) -> list[str]:
    """Return the line of the headings that span several columns, and the rules under them."""
    cells, rules, first = [], [], 1
    for name, width in table.groups:
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{with_math(name, _escape)}}}")
        if name:
            rules.append(rf"\cmidrule(lr){{{first}-{first + width - 1}}}")
        first += width
    return ["    " + " & ".join(cells) + r" \\", "    " + "".join(rules)] if cells else []


def _tabular(table: Table) -> list[str]:
    """Return the lines of a tabular, in a box that LaTeX shrinks if it is wider than the line."""
    cells = aligned(table, _cell, r"\textbf{%s}")
    header, *rows = ("    " + " & ".join(row) + r" \\" for row in cells)
    columns = "".join("r" if number else "l" for number in table.numeric)
    return [
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{columns}}}",
        r"    \toprule",
        *_group_lines(table),
        header,
        r"    \midrule",
        *rows,
        r"    \bottomrule",
        r"  \end{tabular}}\par\smallskip",
    ]


def to_latex(table: Table) -> str:
    """Return the table as a LaTeX float, with its caption and its notes."""
    label = "-".join(re.findall("[a-z0-9]+", table.title.lower()))
    lines = [
        r"\begin{table}  % needs \usepackage{booktabs}, and graphicx to shrink a wide table",
        r"  \centering",
        rf"  \caption{{{_breakable(table.title)}}}\label{{tab:{label}}}\smallskip",
        r"  \small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}",
        *(line for band in _bands(table) for line in _tabular(band)),
        *(rf"  {{\footnotesize {_breakable(note)}\par}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
