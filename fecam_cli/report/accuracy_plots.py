"""Figures of accuracy: the curves over the steps, and the task-by-step matrix."""

from collections.abc import Sequence
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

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
MOST_NUMBERED_TASKS = 11  # beyond this, a number no longer fits in a cell of the matrix
SHADES = LinearSegmentedColormap.from_list("accuracy", ["#e3eef6", "#6fb1d8", "#073a61"])


def _needs_task_axis(results: Sequence[Result]) -> bool:
    """Return whether some task brings no class, so that class counts cannot be the x axis."""
    return any(
        len({s.classes for s in result.steps} - {0}) < len(result.steps) for result in results
    )


def accuracy_curves(results: Sequence[Result]) -> Figure:
    """Draw each result's accuracy after each task as a curve."""
    caption = "Top-1 accuracy after each task, over the test samples of all classes seen so far."
    if any(result.spread for result in results):
        caption += " A band is one standard deviation over seeds."
    figure = new_figure(3.0, caption)
    axes = figure.add_subplot()
    by_task = _needs_task_axis(results)
    for index, result in enumerate(results):
        x = [step.task if by_task else step.classes for step in result.steps]
        y = np.array([step.accuracy for step in result.steps], dtype=float)  # None leaves a gap
        look = curve_style(index, result.bound)
        stride = ceil(len(x) / MOST_MARKERS)
        # Staggered, so that curves that coincide still show their markers.
        axes.plot(
            x,
            y,
            markevery=[-1] if result.last_only else (index % stride, stride),
            clip_on=False,
            **look,
        )
        if result.spread:
            band = np.array([step.deviation for step in result.steps], dtype=float)
            axes.fill_between(x, y - band, y + band, color=look["color"], alpha=0.18, lw=0)
    low, high = axes.get_ylim()
    axes.set_ylim(max(low - 1, 0), min(high + 1, 100))
    axes.set(xlabel="Task" if by_task else "Classes seen", ylabel="Top-1 accuracy (%)")
    axes.grid(axis="y")
    whole_ticks(axes.xaxis)
    if all(len(result.steps) == 1 for result in results):
        axes.set_xticks(x)  # its neighbours are counts that never occurred
    whole_ticks(axes.yaxis)
    add_legend(figure, list(axes.lines), [name_of(result) for result in results])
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
