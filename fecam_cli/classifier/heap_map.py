"""A map of unlabelled photos: which of them are neighbours, and which clusters they form.

The map plays down the ways in which photos of one class differ, such as colour and background, as
far as the taught classes show them. docs/method.md has the reasons for each step.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.cluster.hierarchy import cophenet, linkage

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.centres import NO_VARIANCE, on_sphere
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.methods.fecam_pooled import pooled_scatter
from fecam_cli.classifier.transforms import unit

Indices = NDArray[np.intp]

RIDGE = 2.0  # on the covariance within classes, in units of its mean variance
AXES = 40  # of the map
EVENING = 0.1  # each axis is divided by its variance to this power
NEIGHBOURS = (3, 12)  # of each photo, in a small heap and in a large one
RESOLUTIONS = (1.2, 3.0)  # of the modularity, likewise; more gives smaller clusters
NEAR = 0.6  # the cosine below which a neighbour counts for less
# Only so many photos are clustered and can be neighbours, which keeps the time linear in the heap.
MOST_LANDMARKS = 5000
ROWS_PER_BLOCK = 1024


@dataclass(frozen=True, kw_only=True)
class HeapMap:
    """N photos, as unit vectors in the space of the features and as places on the map."""

    points: Floats  # (N, D)
    origin: Floats  # (D,)
    projection: Floats  # (D, axes)
    places: Floats  # (N, axes), of unit length
    averaging: Any  # sparse (N, N): each row takes a weighted mean of a photo and its neighbours
    clusters: Indices  # (N,)

    @classmethod
    def of(cls, features: Floats, classifier: IncrementalClassifier | None) -> Self:
        """Return the map of photos with these features, as seen with any taught classes."""
        points = on_sphere(features, classifier.space) if classifier else unit(features)
        points = points.astype(np.float32)
        step = max(len(points) / MOST_LANDMARKS, 1)
        landmarks = (step * np.arange(min(len(points), MOST_LANDMARKS))).astype(np.intp)
        origin, projection = _axes(points[landmarks], classifier)
        places = unit((points - origin) @ projection)

        nearest, edges = _neighbours(places, landmarks)
        averaging = edges + sparse.eye_array(len(points), dtype=np.float32)
        averaging = sparse.csr_array(averaging / averaging.sum(axis=1)[:, None])
        settled = unit(averaging @ (averaging @ (averaging @ places)))
        clusters = np.zeros(len(points), np.intp)
        clusters[landmarks] = _clusters(settled[landmarks], edges[landmarks][:, landmarks])
        return cls(
            points=points,
            origin=origin,
            projection=projection,
            places=places,
            averaging=averaging,
            clusters=clusters[nearest],
        )

    def place(self, points: Floats) -> Floats:
        """Return the places of other unit vectors, such as the means of classes."""
        return unit((points - self.origin) @ self.projection)

    def smoothed(self, values: Floats) -> Floats:
        """Return the mean of one value for each photo over its neighbours, and over theirs."""
        return self.averaging @ (self.averaging @ values)

    def belonging(self) -> Floats:
        """Return the share of each photo's neighbours that are in its own cluster."""
        edges = self.averaging.tocoo()
        is_inner = self.clusters[edges.row] == self.clusters[edges.col]
        return np.bincount(edges.row, edges.data * is_inner, len(self.clusters)).astype(float)


def _axes(points: Floats, classifier: IncrementalClassifier | None) -> tuple[Floats, Floats]:
    """Return the origin, and the directions in which the photos differ more than a class's do."""
    width = points.shape[1]
    origin, within = points.mean(axis=0), np.eye(width)
    if classifier:
        scatter, means, _ = pooled_scatter(classifier)
        # A heap of one class has its mean in that class, so the origin lies off it, towards zero.
        origin = 0.48 * (origin + means.mean(axis=0)).astype(np.float32)
        points = np.concatenate([points, means.astype(np.float32)])
        if scatter.trace() > NO_VARIANCE:
            within = RIDGE * within + scatter * (width / scatter.trace())
    spread = (points - origin).T @ (points - origin)
    count = min(AXES, width, len(points))
    variances, axes = linalg.eigh(spread, within, subset_by_index=(width - count, width - 1))
    scales = variances.clip(min=1e-6 * variances.max() + NO_VARIANCE) ** -EVENING
    return origin, (axes * scales).astype(np.float32)


def _neighbours(places: Floats, landmarks: Indices) -> tuple[Indices, Any]:
    """Return each photo's nearest landmark, and a sparse (N, N) matrix of weighted edges.

    An edge leads from each photo to its nearest landmarks. Between landmarks it leads back too.
    """
    size, nearest = len(places), np.arange(len(places))
    count = min(int(np.clip(len(landmarks) ** 0.5 / 2.5, *NEIGHBOURS)), len(landmarks) - 1)
    if not count:
        return nearest, sparse.csr_array((size, size), dtype=np.float32)
    targets, weights = [], []
    for start in range(0, size, ROWS_PER_BLOCK):
        rows = np.arange(start, min(start + ROWS_PER_BLOCK, size))
        similarity = places[rows] @ places[landmarks].T
        similarity[rows[:, None] == landmarks] = -2  # no photo is its own neighbour
        best = np.argpartition(-similarity, count - 1, axis=1)[:, :count]
        values = np.take_along_axis(similarity, best, axis=1)
        order = np.argsort(-values, axis=1)
        targets.append(landmarks[np.take_along_axis(best, order, axis=1)])
        weights.append((np.take_along_axis(values, order, axis=1) / NEAR).clip(0, 1) ** 2)
    target = np.concatenate(targets)
    weight = np.concatenate(weights) / np.sqrt(np.arange(1, count + 1, dtype=np.float32))
    source = np.repeat(np.arange(size), count)
    edges = sparse.csr_array((weight.ravel(), (source, target.ravel())), (size, size))
    is_landmark = np.isin(nearest, landmarks)
    back = edges.multiply(is_landmark[:, None]).T
    return np.where(is_landmark, nearest, target[:, 0]), sparse.csr_array(edges + back)


def _clusters(places: Floats, edges: Any) -> Indices:
    """Return the clusters of Ward's tree, cut where the graph of `edges` has the most modularity.

    A cluster scores the weight of the edges inside it, less the weight that chance would put there.
    """
    size, total = len(places), float(edges.sum())
    if not total:
        return np.arange(size)
    tree = linkage(places, "ward")
    tree[:, 2] = np.arange(size - 1)  # so that `cophenet` gives the step that joins two photos
    upper = sparse.triu(edges, k=1).tocoo()
    first, second = upper.row.astype(np.int64), upper.col.astype(np.int64)
    steps = cophenet(tree)[size * first - first * (first + 1) // 2 + second - first - 1]
    joined_weight = 2 * np.bincount(steps.astype(np.intp), upper.data, size - 1)

    chance = np.clip(size**0.5 / 11, *RESOLUTIONS) / total
    children = tree[:, :2].astype(np.intp).tolist()
    volume, inside = edges.sum(axis=1).tolist(), [0.0] * size  # of each photo, then of each step
    best, is_cut = [-chance * each**2 for each in volume], []
    for (left, right), weight in zip(children, joined_weight, strict=True):
        volume.append(volume[left] + volume[right])
        inside.append(inside[left] + inside[right] + weight)
        whole, parts = inside[-1] - chance * volume[-1] ** 2, best[left] + best[right]
        best.append(max(whole, parts))
        is_cut.append(parts >= whole)

    owner = np.arange(2 * size - 1)  # the highest node of each node's cluster
    for step in reversed(range(size - 1)):
        node = size + step
        if owner[node] != node or not is_cut[step]:
            owner[children[step]] = owner[node]
    return np.unique(owner[:size], return_inverse=True)[1]
