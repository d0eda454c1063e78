"""Where each photo of a heap belongs: in a taught class, in a new group, or among the unsure.

The classifier alone names a photo's class. The heap only helps to judge whether to believe it: the
photos of an untaught class lie together, and all a little off the class that they are taken for.
The constants were chosen on validation images: see docs/method.md.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import Judge, sigmoid, softmax
from fecam_cli.classifier.heap_map import HeapMap, Indices
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.scoring import row_blocks
from fecam_cli.classifier.transforms import unit

UNLABELLED, NO_CLASS = -1, -2  # in place of a class's column; the second is a counter-example's
NO_GROUP = -1

CUE_WEIGHTS, CUE_BIAS = (7.9, 0.9), 1.75  # give the log odds that a photo is of no taught class
SMALL_HEAP = 40  # photos, at which those cues count as much as the classifier's own confidence
NOVEL_CHANCE = 0.6  # the least such chance of a photo whose novelty is above 1
SURE = 0.72  # the least chance of being right at which a photo is filed
NEW_CLUSTER, NEW_PHOTO = 0.4, 0.4  # the least chance of being untaught, in a new group
LEAST_BELONGING, FEWEST_IN_A_GROUP = 0.7, 4
TYPICAL_SHARE, TYPICAL_PRIOR = 0.1, 3  # see `_beyond_typical`


@dataclass(frozen=True, kw_only=True)
class Proposals:
    """A row for each photo of a heap. Only the rows of unlabelled photos say anything."""

    columns: Indices  # the classifier's nearest class; `UNLABELLED` if it has none
    confidence: Floats  # the chance that this class is right, given the whole heap
    is_filed: NDArray[np.bool_]  # it is sure enough to go into that class
    groups: Indices  # from 0 up, the largest new group first; or `NO_GROUP`
    is_of_no_class: NDArray[np.bool_]  # it is like a counter-example
    typicality: Floats  # how near the middle of its cluster it lies


def _beyond_typical(distances: Floats, columns: Indices) -> Floats:
    """Return each distance less that of the nearest tenth of the photos of the same class.

    Photos of another day all lie further from their classes, and this takes that off.
    """
    overall, result = np.quantile(distances, TYPICAL_SHARE), distances.copy()
    for column in np.unique(columns):
        own = distances[columns == column]
        typical = len(own) * np.quantile(own, TYPICAL_SHARE) + TYPICAL_PRIOR * overall
        result[columns == column] -= typical / (len(own) + TYPICAL_PRIOR)
    return result


def untaught_cues(heap: HeapMap, classifier: IncrementalClassifier, columns: Indices) -> Floats:
    """Return two measures (N, 2) of how far each photo's neighbourhood lies from its class."""
    own_place = heap.place(classifier.centres.means.astype(np.float32))[columns]
    local_cosine = np.vecdot(unit(heap.smoothed(heap.places)), own_place)
    mean_cosine = heap.smoothed(np.vecdot(heap.places, own_place))
    return np.column_stack([-mean_cosine, _beyond_typical(np.log(1.02 - local_cosine), columns)])


def _new_groups(heap: HeapMap, untaught: Floats, is_open: NDArray[np.bool_]) -> Indices:
    """Return the group of each open photo, given each one's chance of being `untaught`."""
    count = heap.clusters.max() + 1
    members = heap.clusters[is_open]
    sizes = np.bincount(members, minlength=count)
    is_new = np.bincount(members, untaught[is_open], count) > NEW_CLUSTER * sizes
    is_grouped = is_open & is_new[heap.clusters] & (untaught > NEW_PHOTO)
    is_grouped &= heap.belonging() > LEAST_BELONGING
    sizes = np.bincount(heap.clusters[is_grouped], minlength=count)
    numbers = np.argsort(np.argsort(-sizes, kind="stable"))
    is_grouped &= sizes[heap.clusters] >= FEWEST_IN_A_GROUP
    return np.where(is_grouped, numbers[heap.clusters], NO_GROUP)


def _typicality(heap: HeapMap) -> Floats:
    sums = np.zeros((heap.clusters.max() + 1, heap.places.shape[1]))
    np.add.at(sums, heap.clusters, heap.places)
    return np.vecdot(heap.places, sums[heap.clusters])


def group_only(heap: HeapMap, labels: Indices) -> Proposals:
    """Return the proposals of a run that has no class yet."""
    size = len(labels)
    return Proposals(
        columns=np.full(size, UNLABELLED),
        confidence=np.zeros(size),
        is_filed=np.zeros(size, bool),
        groups=_new_groups(heap, np.ones(size), labels == UNLABELLED),
        is_of_no_class=np.zeros(size, bool),
        typicality=_typicality(heap),
    )


def propose(
    heap: HeapMap,
    distances_of: Callable[[Indices], Floats],
    labels: Indices,
    classifier: IncrementalClassifier,
    judge: Judge,
) -> Proposals:
    """Return a proposal for each photo whose label is `UNLABELLED`.

    The other labels are columns of the classifier, or `NO_CLASS`. `distances_of` gives the
    classifier's distances for some rows.
    """
    size, unlabelled = len(labels), np.flatnonzero(labels == UNLABELLED)
    columns, best, doubt = labels.clip(min=0), np.zeros(size), np.zeros(size)
    is_novel, is_unknown, is_of_no_class = np.zeros((3, size), bool)
    for block in row_blocks(len(unlabelled), len(classifier.names), classifier.feature_dim):
        rows = unlabelled[block]
        points, distances = heap.points[rows], distances_of(rows)
        verdicts = judge.verdicts(points, distances.astype(np.float64))
        columns[rows] = distances.argmin(axis=1)
        best[rows] = softmax(distances, judge.calibration.sharpness).max(axis=1)
        doubt[rows] = 1 - verdicts.confidences.max(axis=1) / best[rows]
        is_novel[rows], is_unknown[rows] = verdicts.novelty > 1, verdicts.unknown
        is_of_no_class[rows] = is_novel[rows] & judge.is_like_a_counter_example(points)

    untaught = sigmoid(untaught_cues(heap, classifier, columns) @ CUE_WEIGHTS + CUE_BIAS)
    untaught = (size * untaught + SMALL_HEAP * doubt) / (size + SMALL_HEAP)
    untaught = np.maximum(untaught, NOVEL_CHANCE * is_novel)
    groups = _new_groups(heap, untaught, (labels == UNLABELLED) & ~is_of_no_class)
    confidence = (1 - untaught) * best
    return Proposals(
        columns=columns,
        confidence=confidence,
        is_filed=(confidence > SURE) & ~is_unknown & (groups == NO_GROUP),
        groups=groups,
        is_of_no_class=is_of_no_class,
        typicality=_typicality(heap),
    )
