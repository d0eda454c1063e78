"""Figures of accuracy: the curves over the steps, and the task-by-step matrix."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fecam_cli.report.comparisons import protocols_of
from fecam_cli.report.measures import name_of
from fecam_cli.report.results import Result
from fecam_cli.report.theme import (
    INK,
    add_legend,
    curve_style,
    drawable_name,
    new_figure,
    whole_ticks,
)

MOST_MARKERS = 12  # on one curve; more would hide its dashes
PANELS_IN_A_ROW, PANEL_WIDTH = 3, 3.0  # inches, so that one panel with its axis is a column wide
MOST_NUMBERED_TASKS = 11  # beyond this, a number no longer fits in a cell of the matrix
SHADES = LinearSegmentedColormap.from_list("accuracy", ["#e3eef6", "#6fb1d8", "#073a61"])


def _needs_task_axis(results: Sequence[Result]) -> bool:
    """Return whether some task brings no class, so that class counts cannot be the x axis."""
    return any(
        len({s.classes for s in result.steps} - {0}) < len(result.steps) for result in results
    )


def _draw_curves(axes: Axes, results: Sequence[Result], names: list[str]) -> None:
    """Draw each result's accuracy after each task. Its place among `names` gives its style."""
    by_task = _needs_task_axis(results)
    for result in results:
        x = [step.task if by_task else step.classes for step in result.steps]
        y = np.array([step.accuracy for step in result.steps], dtype=float)  # None leaves a gap
        index = names.index(name_of(result))
        look = curve_style(index, result.bound)
        stride = ceil(len(x) / MOST_MARKERS)
        # Staggered, so that curves that coincide still show their markers.
        markers = [-1] if result.last_only else (index % stride, stride)
        axes.plot(x, y, markevery=markers, clip_on=False, **look)
        if result.spread:
            band = np.array([step.deviation for step in result.steps], dtype=float)
            axes.fill_between(x, y - band, y + band, color=look["color"], alpha=0.18, lw=0)
    axes.set(xlabel="Task" if by_task else "Classes seen")
    axes.grid(axis="y")
    whole_ticks(axes.xaxis)
    if all(len(result.steps) == 1 for result in results):
        axes.set_xticks(x)  # its neighbours are counts that never occurred
    whole_ticks(axes.yaxis)


def accuracy_curves(results: Sequence[Result]) -> Figure:
    """Draw each result's accuracy after each task as a curve, with a panel for each protocol."""
    caption = "Top-1 accuracy after each task, over the test samples of all classes seen so far."
    if any(result.spread for result in results):
        caption += " A band is one standard deviation over seeds."
    panels, names = protocols_of(results), list(dict.fromkeys(map(name_of, results)))
    rows = ceil(len(panels) / PANELS_IN_A_ROW)
    columns = ceil(len(panels) / rows)
    figure = new_figure(3.0 * rows, caption, 1 + PANEL_WIDTH * columns)
    lines: dict[str, Artist] = {}
    for place, (protocol, members) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, place + 1, sharey=next(iter(figure.axes), None))
        _draw_curves(axes, members, names)
        axes.set_title(drawable_name(protocol, PANEL_WIDTH))
        if place % columns == 0:
            axes.set_ylabel("Top-1 accuracy (%)")
        lines |= dict(zip(map(name_of, members), axes.lines, strict=True))
    low, high = axes.get_ylim()
    axes.set_ylim(max(low - 1, 0), min(high + 1, 100))
    add_legend(figure, [lines[name] for name in names], names, are_labels=True)
    return figure


def _number_cells(axes: Axes, scores: NDArray[np.float64], scale: Normalize) -> None:
    """Write each score into its cell of the matrix, in a colour that shows on its shade."""
    decimals, size = (1, 9) if len(scores) <= 6 else (0, 8)
    for step, task in np.argwhere(~np.isnan(scores)):
        score = scores[step, task]
        colour = "white" if scale(score) > 0.64 else INK
        text = f"{score:.{decimals}f}"
        axes.text(task, step, text, color=colour, size=size, ha="center", va="center")


def task_matrix(result: Result) -> Figure:
    """Draw the accuracy on each task after each later one as a shaded matrix."""
    tasks = len(result.steps)
    scores = np.full((tasks, tasks), np.nan)
    for row, step in zip(scores, result.steps, strict=True):
        row[: len(step.per_task)] = step.per_task
    # Whole tens around the scores: 0 to 100 would leave a good classifier's matrix in one shade.
    low = 10 * np.floor(np.nanmin(scores, initial=90) / 10)
    scale = Normalize(low, 10 * np.ceil(np.nanmax(scores, initial=low + 10) / 10))

    caption = "Accuracy on each task's test samples. Read down a column to see a task forgotten."
    figure = new_figure(3.18, caption)
    axes = figure.add_subplot()
    image = axes.imshow(scores, cmap=SHADES, norm=scale, aspect="auto", interpolation="nearest")
    axes.set(
        xlabel="Tested on task", ylabel="After task", title=drawable_name(name_of(result), 2.7)
    )
    numbered = tasks <= MOST_NUMBERED_TASKS
    for axis in (axes.xaxis, axes.yaxis):
        whole_ticks(axis, MOST_NUMBERED_TASKS if numbered else 6)
    if numbered:
        _number_cells(axes, scores, scale)
    figure.colorbar(image, label="Top-1 accuracy (%)", aspect=30, pad=0.02).outline.set(lw=0)
    return figure
