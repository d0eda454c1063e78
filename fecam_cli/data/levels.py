"""Asking for `--levels` before anything is learned from images that would be nearly flat.

A file with 16 bits or floats does not say which levels are black and white, and scanners use only a
small part of them. A few images cannot tell whether they are to keep their brightness relative to
each other, so the user chooses.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fecam_cli.data.containers import Member, fetched, reading_order
from fecam_cli.data.images import DeepImage, measure_deep
from fecam_cli.errors import UsageError
from fecam_cli.settings import WHOLE_RANGE

LOOKED_AT, MEASURED = 32, 256  # images: to notice flat ones, and then to find their levels


def _some_deep_images(images: Sequence[Any], most: int) -> list[DeepImage]:
    """Measure those of a few of the images that have more than 8 bits for a level."""
    if len(images) > most and isinstance(images[0], Member):  # only its start is quick to read
        rows = reading_order(images)[:most]
    else:
        rows = np.linspace(0, len(images) - 1, min(most, len(images))).astype(np.int64)
    measured = map(measure_deep, fetched(images[row] for row in rows))
    return [each for each in measured if each]


def _suitable_levels(images: Iterable[DeepImage]) -> str:
    """Return the value of `--levels` that covers these images, but for far outliers."""
    table = np.array([each.levels for each in images])
    least, low = table[:, 0].min(), table[:, 1].min()
    high, greatest = table[:, 2].max(), table[:, 3].max()
    span = (high - low) or (greatest - least) or 1
    black, white = max(least, low - span), min(greatest, high + span)
    ends = black, white if white > black else black + span
    return ":".join(np.format_float_positional(np.float32(end), trim="-") for end in ends)


def check_levels(images: Sequence[Any], asked: str | None, can_choose: bool = True) -> None:
    """Raise if no `--levels` are `asked` for, and most of the deep images are nearly flat.

    The images may be Pillow's too. A run that has its classes no longer `can_choose` its levels.
    """
    if asked:
        return
    deep = _some_deep_images(images, LOOKED_AT)
    flat = [each for each in deep if each.is_flat]
    if 2 * len(flat) <= len(deep):
        return
    gray = [each for each in _some_deep_images(images, MEASURED) + flat if each.is_gray]
    if flat[0].is_gray:
        remedy = (
            f"give --levels {_suitable_levels(gray)} to name their black and white, or --levels "
            "stretch to take each image's own"
        )
        remedy += "" if can_choose else ", in a new --run-dir"
    else:
        remedy = "save them with 8 bits for each colour, or as 16-bit gray"
    raise UsageError(
        f"images such as {flat[0].name} use so few of their levels that they would be nearly flat",
        f"{remedy}. If they are meant to be flat, give --levels {WHOLE_RANGE}",
    )
