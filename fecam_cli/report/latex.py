"""A table as LaTeX that needs only booktabs, and stays within the width of the text."""

import math
import re
from dataclasses import replace
from functools import partial
from itertools import product

from fecam_cli.report.formats import MISSING, Table, aligned, printable

TEXT_WIDTH = 345  # points, in LaTeX's article class; most papers have more
LONGEST_CELLS = (30, 16)  # characters on one line: as a rule, and where the table is too wide
# A size, the points that a character takes in it, and those on each side of a column.
SIZES = (
    (r"\normalsize", 5.6, 6.0),
    (r"\small", 5.2, 4.0),
    (r"\footnotesize", 4.8, 3.0),
    (r"\scriptsize", 4.5, 2.0),
)
# Eleven sessions fit on a line only in this. With graphicx, it shrinks no more than needed.
SMALLEST = (r"\ifdefined\rotatebox\scriptsize\else\tiny\fi", 3.7, 1.5)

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
        "γ": r"$\gamma$",
        "λ": r"$\lambda$",
        MISSING: "--",
    }
)
# pdfLaTeX stops at any other letter, so only the engines that know Unicode are shown one.
_FOREIGN = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčŁłŃńŘřŚśŠšŹ-ž]+")


def _foreign(found: re.Match[str]) -> str:
    codes = " ".join(f"U+{ord(sign):04X}" for sign in found[0])
    return rf"\ifdefined\Umathcode {found[0]}\else {codes}\fi{{}}"


def _text(text: str) -> str:
    # Two hyphens in a name must not join into a dash, and one before a number is a minus.
    escaped = "-{}".join(part.translate(_SIGNS) for part in re.split("-(?=-)", printable(text)))
    return _FOREIGN.sub(_foreign, re.sub(r"^-(?=\d)", "$-$", escaped))


def _breakable(text: str) -> str:
    """The text, with places to break a line in long words such as paths."""
    pieces = re.sub(r"\S{12}(?=\S{6})", "\\g<0>\0", printable(text)).split("\0")
    return r"\allowbreak{}".join(map(_text, pieces))


def _length(text: str) -> int:
    """The characters that are set, at most."""
    plain = printable(text).translate(dict.fromkeys(_SIGNS, "x"))
    return len(_FOREIGN.sub(lambda found: "U+XXXXX " * len(found[0]), plain))


def _cell(longest: int, text: str) -> str:
    if _length(text) <= longest:
        return _text(text)
    return rf"\parbox[t]{{{longest // 2}em}}{{\raggedright {_breakable(text)}\strut}}"


def _width(table: Table, character: float, gap: float, longest: int) -> float:
    columns = zip(table.header, *table.rows, strict=True)
    return sum(min(max(map(_length, cells)), longest) * character + 2 * gap for cells in columns)


def _bands(table: Table, count: int) -> list[Table]:
    """The table cut into bands of columns, each of which repeats the first."""
    step = max(1, math.ceil((len(table.header) - 1) / count))
    return [
        replace(
            table,
            header=[table.header[k] for k in kept],
            rows=[[row[k] for k in kept] for row in table.rows],
            numeric=[table.numeric[k] for k in kept],
            best=frozenset((row, kept.index(k)) for row, k in table.best if k in kept),
        )
        for start in range(1, max(2, len(table.header)), step)
        for kept in [[0, *range(start, min(start + step, len(table.header)))]]
    ]


def _tabular(table: Table, longest: int) -> list[str]:
    header, *rows = (
        "    " + " & ".join(row) + r" \\"
        for row in aligned(table, partial(_cell, longest), r"\textbf{%s}")
    )
    columns = "".join("r" if number else "l" for number in table.numeric)
    return [
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{columns}}}",
        r"    \toprule",
        header,
        r"    \midrule",
        *rows,
        r"    \bottomrule",
        r"  \end{tabular}}\par\smallskip",
    ]


def to_latex(table: Table) -> str:
    """The table in the largest type that fits. One that is too wide for any is set in bands."""
    styles = [*product(LONGEST_CELLS, SIZES), *product(LONGEST_CELLS, [SMALLEST])]
    layouts = product(range(1, len(table.header) + 1), styles)
    for count, (longest, (size, character, gap)) in layouts:  # noqa: B007
        bands = _bands(table, count)
        if all(_width(band, character, gap, longest) <= TEXT_WIDTH for band in bands):
            break
    label = "-".join(re.findall("[a-z0-9]+", table.title.lower()))
    lines = [
        r"\begin{table}  % needs \usepackage{booktabs}, and graphicx to fit a narrow column",
        r"  \centering",
        rf"  \caption{{{_breakable(table.title)}}}\label{{tab:{label}}}\smallskip",
        rf"  {size}\setlength{{\tabcolsep}}{{{gap:g}pt}}\providecommand{{\resizebox}}[3]{{#3}}",
        *(line for band in bands for line in _tabular(band, longest)),
        *(rf"  {{\footnotesize {_breakable(note)}\par}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
