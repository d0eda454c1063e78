"""Figures of the features themselves: singular values and t-SNE maps."""

from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from fecam_cli.report.analyses import Analyses, Floats
from fecam_cli.report.theme import (
    GREY,
    add_legend,
    curve_style,
    drawable_name,
    new_figure,
    whole_ticks,
)

# The group shows in the hue and the marker. Shades only part neighbours: letters name the classes.
BASE_SHADES = ("#0072b2", "#56b4e9", "#0b3c61")
NEW_SHADES = ("#d55e00", "#e69f00", "#8c3500")
KEY_WIDTH = 1.05  # inches for a name, so that the key has three columns


class _Cluster(NamedTuple):
    tag: str
    name: str
    rows: NDArray[np.bool_]
    look: dict[str, Any]


def singular_values(analyses: Analyses) -> Figure:
    """Draw the mean spectrum of the base classes and that of the new ones."""
    caption = (
        "Singular values of each class's centred features, scaled for its number of samples, "
        "averaged within the group. A higher curve means classes that are more spread out."
    )
    figure = new_figure(3.0, caption)
    axes = figure.add_subplot()
    groups = {"Base classes": analyses.base_spectrum, "New classes": analyses.new_spectrum}
    for index, (name, spectrum) in enumerate(groups.items()):
        if len(spectrum):
            ranks = np.arange(1, len(spectrum) + 1)
            axes.plot(
                ranks, spectrum, label=name, markevery=len(ranks) // 10 + 1, **curve_style(index)
            )
    axes.set(xlabel="Rank", ylabel="Singular value", ylim=(0, None))
    axes.grid(axis="y")
    whole_ticks(axes.xaxis)
    axes.legend(loc="upper right", handlelength=2.8)
    return figure


def _tag(index: int) -> str:
    """Return a class's mark on the map: A to Z, then A1. A number could pass for its name."""
    lap, letter = divmod(index, len(ascii_uppercase))
    return f"{ascii_uppercase[letter]}{lap or ''}"


def _clusters(analyses: Analyses) -> list[_Cluster]:
    """Return each class's mark, rows and style: the base classes, then the new ones."""
    clusters: list[_Cluster] = []
    groups = ((analyses.is_base, BASE_SHADES, "o"), (~analyses.is_base, NEW_SHADES, "^"))
    for members, shades, marker in groups:
        for index, label in enumerate(np.unique(analyses.labels[members])):
            look = {"color": shades[index % len(shades)], "marker": marker, "ls": "", "mew": 0}
            rows = members & (analyses.labels == label)
            clusters.append(_Cluster(_tag(len(clusters)), analyses.names[label], rows, look))
    return clusters


def _scatter(axes: Axes, points: Floats, clusters: list[_Cluster]) -> None:
    """Draw each class's points, with its mark at their median."""
    plate = {"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.75, "lw": 0}
    size = 2.2 if len(points) > 300 else 4
    for cluster in clusters:
        own = points[cluster.rows]
        axes.plot(*own.T, markersize=size, alpha=0.75, **cluster.look)
        x, y = np.median(own, axis=0)
        axes.text(x, y, cluster.tag, size=8, ha="center", va="center", bbox=plate)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color=GREY, linewidth=0.4)


def _tsne_caption(analyses: Analyses, keys: list[str]) -> str:
    """Return the maps' caption, which spells out any name that the legend had to cut."""
    sentences = ["t-SNE of a sample of training features. Circles are base classes."]
    if not analyses.is_base.all():
        sentences.append("Triangles are new classes.")
    if analyses.tukey_map is None:
        sentences.append("There is one map, as Tukey's transform is undefined for signed features.")
    if altered := [key for key in keys if drawable_name(key, KEY_WIDTH) != key]:
        sentences.append(f"In full: {'; '.join(altered)}.")
    return " ".join(sentences)


def tsne_maps(analyses: Analyses) -> Figure:
    """Draw the t-SNE maps without and with Tukey's transform, side by side."""
    views = {"Without Tukey": analyses.raw_map, "With Tukey": analyses.tukey_map}
    maps = {title: points for title, points in views.items() if points is not None}
    clusters = _clusters(analyses)
    keys = [f"{cluster.tag}: {cluster.name}" for cluster in clusters]
    figure = new_figure(2.3 if len(maps) > 1 else 3.0, _tsne_caption(analyses, keys))
    for position, (title, points) in enumerate(maps.items(), start=1):
        _scatter(figure.add_subplot(1, len(maps), position, title=title), points, clusters)
    handles = [Line2D([], [], markersize=6, **cluster.look) for cluster in clusters]
    add_legend(figure, handles, [drawable_name(key, KEY_WIDTH) for key in keys], handle_length=0.2)
    return figure
