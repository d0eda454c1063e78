"""The network that a run of photos begins with, where nobody has named one.

The choices were made on validation images: see docs/results.md.
"""

import statistics
from contextlib import suppress

import numpy as np

from fecam_cli.data.containers import fetched
from fecam_cli.data.images import BrokenImageError, open_image
from fecam_cli.data.samples import Samples
from fecam_cli.run.context import Context
from fecam_cli.settings import Settings

DEFAULT_METHOD = "fecam-pooled"
SMALL_NETWORK, LARGER_NETWORK = (
    "vit_small_patch14_dinov2.lvd142m",
    "vit_base_patch14_dinov2.lvd142m",
)
LAYERS, RANK = "auto", 64
PHOTO_SIZE, THUMBNAIL_SIZE = 224, 168  # of the network's input
LARGEST_THUMBNAIL = 64  # its shorter side
MEASURED = 9  # of the photos, to know their size


def usual_side(photos: Samples) -> float:
    """Return the median shorter side of a few of these photos. Large ones may count as smaller."""
    rows = np.unique(np.linspace(0, len(photos) - 1, min(MEASURED, len(photos))).astype(int))
    sides = []
    for image in fetched(photos.images_of(rows)):
        with suppress(BrokenImageError):  # it is reported when all are read
            sides.append(min(open_image(image, side=2 * PHOTO_SIZE).size))
    return statistics.median(sides or [PHOTO_SIZE])


def default_size(side: float) -> int:
    """Return the side of the network's input for photos of this shorter side."""
    return THUMBNAIL_SIZE if side <= LARGEST_THUMBNAIL else PHOTO_SIZE


def with_photo_defaults(context: Context, photos: Samples) -> Context:
    """Return the context of an `add`, with the default network if the run has none so far."""
    files, asked = context.files, context.asked
    checkpoint = files.training or files.backbone
    # A first `add --adapt` that was stopped has left its training, and goes on as it began.
    is_resumed = bool(checkpoint and checkpoint.is_of_photos and checkpoint.given.get("layers"))
    if files.has_stats_file or asked.given("backbone", "checkpoint"):
        return context
    if checkpoint and is_resumed:
        defaults = Settings.recorded(checkpoint.given).only("backbone", "img_size", "layers")
    elif files.is_blank:
        size = default_size(usual_side(photos))
        if asked.resize:  # the input cannot be larger, and a squashed photo is to be seen whole
            side, is_squashed, _ = asked.resize.partition("x")
            size = int(side) if is_squashed else min(size, int(side))
        defaults = Settings(backbone=SMALL_NETWORK, img_size=size, layers=LAYERS)
    else:
        return context
    if asked.method in (None, DEFAULT_METHOD):
        defaults = defaults.over(Settings(rank=RANK))
    unasked = {name: value for name, value in defaults.given().items() if name not in asked.given()}
    context.close()
    return context.reopened(flags=context.flags.over(Settings(**unasked)))
