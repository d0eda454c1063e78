"""Near twins: samples of one class that are much alike, such as the frames of one burst.

A sample that is held out while its twin is learned flatters the classifier, so twins share a fold.
"""

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats

# Two groups are twins if the mean squared distance between their samples is below this share of
# the median in the whole class. It was chosen on validation images: see docs/method.md.
TWIN_DISTANCE = 0.6
# A photo is a copy of another that was saved again or resized, if their squared distance is below
# this share of a class's variance. It was chosen on validation images too.
COPY_DISTANCE = 0.2
MOST_COMPARED = 500  # neighbouring samples, which keeps the time linear in the size of a class


def _average_linkage(points: Floats) -> NDArray[np.intp]:
    """Return, for each unit vector, the first row of its group of twins."""
    count = len(points)
    groups, sizes = np.arange(count), np.ones(count)
    distances = (2 - 2 * points @ points.T).clip(min=0)
    limit = TWIN_DISTANCE * np.median(distances[np.triu_indices(count, 1)]) if count > 1 else 0
    np.fill_diagonal(distances, np.inf)
    while True:
        first, second = sorted(divmod(int(distances.argmin()), count))
        if not distances[first, second] < limit:
            return groups
        pair = [first, second]
        distances[first] = distances[:, first] = sizes[pair] @ distances[pair] / sizes[pair].sum()
        distances[second] = distances[:, second] = np.inf
        sizes[first] += sizes[second]
        groups[groups == second] = first


def twin_groups(points: Floats) -> NDArray[np.intp]:
    """Return a number for each of one class's unit vectors, which its near twins share."""
    starts = range(0, len(points), MOST_COMPARED)
    return np.concatenate([at + _average_linkage(points[at : at + MOST_COMPARED]) for at in starts])


def are_near_copies(points: Floats, learned: Floats, variance: float) -> NDArray[np.bool_]:
    """Return which unit vectors nearly equal a `learned` one, for classes of that `variance`."""
    starts = range(0, len(points), MOST_COMPARED)
    cosines = [(points[at : at + MOST_COMPARED] @ learned.T).max(1, initial=-1) for at in starts]
    return 2 - 2 * np.concatenate(cosines) < COPY_DISTANCE * variance


def deal(groups: NDArray[np.intp], folds: int) -> NDArray[np.intp]:
    """Return a fold for each sample, with every group in one fold and the folds of like size."""
    numbers, sizes = np.unique(groups, return_counts=True)
    filled, fold_of = np.zeros(folds), np.zeros(numbers.max() + 1, np.intp)
    for index in np.argsort(-sizes, kind="stable"):
        fold = fold_of[numbers[index]] = filled.argmin()
        filled[fold] += sizes[index]
    return fold_of[groups]
