"""The look that all figures share, and how names are drawn in them."""

from bisect import bisect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import ceil
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from fecam_cli.report.formats import printable
from fecam_cli.report.label_math import split_math

# Inches. One column of a paper; on a phone, text shrinks to no less than about 10 px.
WIDTH = 4.0
FONT = "DejaVu Sans"  # ships with matplotlib, so figures look the same everywhere
FONT_SIZE = 9  # points
INK, GREY = "#1d2733", "#6b7480"

# Okabe and Ito's colours for colour-blind readers, less the yellow that fades on white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000", "#56b4e9")
_MARKERS = "osD^vPX<>*p"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))

_SETTINGS: dict[str, Any] = {
    "font.family": FONT,
    "font.size": FONT_SIZE,
    "text.parse_math": False,  # a "$" in a name is a dollar sign
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.titlesize": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": "#e4e7eb",
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.35,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "fecam",  # the same figure gives the same bytes
}


def themed() -> AbstractContextManager[None]:
    """Return a context with our matplotlib settings. Drawing and saving both need it."""
    return matplotlib.style.context(["default", _SETTINGS])


def curve_style(index: int, bound: bool = False) -> dict[str, Any]:
    """Return the style of a plot's nth curve, which differs from others in more than colour."""
    return {
        "color": GREY if bound else _COLOURS[index % len(_COLOURS)],
        "markerfacecolor": "white" if bound else "auto",
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _DASHES[index % len(_DASHES)],
    }


def new_figure(height: float, caption: str, width: float = WIDTH) -> Figure:
    """Return an empty figure, with the caption as its label for the page to print."""
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.set_label(caption)
    return figure


def whole_ticks(axis: Axis, most: int = 7) -> None:
    """Put about `most` ticks on an axis, at round whole numbers."""
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _inches(text: str) -> float:
    """Return how wide the text is drawn."""
    font = FontProperties(family=[FONT], size=FONT_SIZE)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def drawable_name(name: str, width: float = 0.85 * WIDTH) -> str:
    """Return a name cut to `width` inches, with escapes for the letters that the font lacks."""
    font = get_font(findfont(FontProperties(family=[FONT])))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(name))
    if _inches(text) <= width:
        return text
    too_long = bisect(range(len(text)), width, key=lambda length: _inches(text[:length] + "…"))
    return text[: too_long - 1] + "…"


def add_legend(
    figure: Figure,
    handles: Sequence[Artist],
    names: Sequence[str],
    handle_length: float = 2.8,
    are_labels: bool = False,
) -> None:
    """Add a legend under the plot, where it hides nothing, and grow the figure to hold it.

    Names that `are_labels` of rows may hold mathematics.
    """
    labels = [drawable_name(name) for name in names]
    em = FONT_SIZE / 72  # inches
    column_width = max(map(_inches, labels)) + em * (handle_length + 1.7)  # with both gaps
    columns = max(1, int(figure.get_figwidth() / max(column_width, WIDTH / 3.01)))
    legend = figure.legend(
        handles,
        ["name"] * len(labels),  # matplotlib would drop a label that starts with "_"
        loc="outside lower center",
        ncols=columns,
        handlelength=handle_length,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
        text.set_parse_math(are_labels and len(split_math(label)) > 1)
    figure.set_figheight(figure.get_figheight() + 1.4 * em * ceil(len(labels) / columns))
