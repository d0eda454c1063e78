"""Finding the images that are another one saved again or resized, by their thumbnails.

No network takes part, so every backbone and every method is tested on the same images.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fecam_cli import interrupts, machine, progress
from fecam_cli.data.containers import fetched, reading_order
from fecam_cli.data.images import open_image
from fecam_cli.data.samples import ImageSource, Pixels, Samples

SIDE = 16  # of a thumbnail
# A copy's thumbnail differs from its original's by fewer levels than this, as a root mean square.
MOST_LEVELS = 5
# The images of a fixed camera are all that much alike. So a copy must also be so many times nearer
# to its original than to the last of so many nearest images.
TIMES_NEARER, NEIGHBOURS = 5, 10
BLOCK = 500  # images that are compared at once


def thumbnails(images: list[ImageSource], levels: str | None) -> Pixels:
    """Return each image's thumbnail as one row. `levels` is the value of `--levels`."""

    def shrunk(image: ImageSource) -> Pixels:
        whole = open_image(image, levels, side=4 * SIDE)
        return np.asarray(whole.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()

    order, rows = reading_order(images), np.empty((len(images), 3 * SIDE**2), np.uint8)
    found = machine.in_threads(shrunk, fetched(images[row] for row in order), machine.cpus())
    with progress.track("Looking for copies", len(images), "images") as advance:
        for row, thumbnail in zip(order, found, strict=True):
            interrupts.check()
            rows[row] = thumbnail
            advance(1)
    return rows


def nearest_differences(queries: Pixels, learned: Pixels) -> NDArray[np.float64]:
    """Return how many levels each thumbnail differs by from its nearest `learned` ones, rising."""
    x, y = queries.astype(np.float64), learned.astype(np.float64)
    squares = np.vecdot(x, x)[:, None] - 2 * x @ y.T + np.vecdot(y, y)
    return np.sqrt(np.sort(squares)[:, :NEIGHBOURS] / x.shape[1])


def _blocks_of_like_brightness(
    queries: Pixels, learned: Pixels
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield rows of `queries`, with the rows of `learned` that are about as bright.

    A copy is as bright as its original, so the time need not grow with the square of a class.
    """
    own, theirs = queries.sum(axis=1), learned.sum(axis=1)
    own_order, their_order = own.argsort(), theirs.argsort()
    for start in range(0, len(queries), BLOCK):
        rows = own_order[start : start + BLOCK]
        first, last = theirs.searchsorted(own[rows[[0, -1]]], sorter=their_order)
        yield rows, their_order[max(first - 4 * BLOCK, 0) : last + 4 * BLOCK]


def are_near_copies(train: Samples, test: Samples, levels: str | None) -> NDArray[np.bool_]:
    """Return which test images look just like one training image of their class. It reads all."""
    everything = thumbnails(train.images_of() + test.images_of(), levels)
    of_train, of_test = np.split(everything, [len(train)])
    found = np.zeros(len(test), bool)
    for name in test.by_class.keys() & train.by_class.keys():
        queries, learned = of_test[test.by_class[name]], of_train[train.by_class[name]]
        for rows, candidates in _blocks_of_like_brightness(queries, learned):
            differences = nearest_differences(queries[rows], learned[candidates])
            limit = np.minimum(MOST_LEVELS, differences[:, -1] / TIMES_NEARER)
            found[test.by_class[name][rows]] = differences[:, 0] < limit
    return found
