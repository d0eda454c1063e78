"""Squared Mahalanobis distances from many samples to many classes, as matrix products."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Array, Backend, Floats
from fecam_cli.classifier.forms import ClassModel, SharingKernel, whitened
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.transforms import embed
from fecam_cli.errors import CannotFitError

CPU_ROWS, GPU_ROWS = 2048, 8192  # of one product
MOST_IN_A_GROUP = 256  # classes: a kernel's matrices grow with the square of their number
FLOATS_PER_BLOCK = 20_000_000

Advance = Callable[[int], None]  # is told of each further number of classes that are done


def row_blocks(rows: int, classes: int, feature_dim: int, backend: Backend = NUMPY) -> list[slice]:
    """Cut rows into equal blocks whose features and distances take a bounded memory.

    Large class models are read again for each block, so one is never too small to repay that.
    """
    most_rows = max(FLOATS_PER_BLOCK // (classes + 2 * feature_dim), CPU_ROWS)
    if backend.device:
        most_rows *= 8
    count = math.ceil(rows / most_rows)
    return [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]


def by_form(
    models: Iterable[ClassModel], capacity: float, most: float = math.inf
) -> Iterator[dict[int, Any]]:
    """Yield groups of models of one form, each as a dict from column to model.

    A group is closed when the `kernel_share`s of its models add up to `capacity`, or it has `most`.
    """
    groups: dict[type, dict[int, Any]] = defaultdict(dict)
    filled: dict[type, float] = defaultdict(float)
    for column, model in enumerate(models):
        form = type(model)
        groups[form][column] = model
        filled[form] += model.kernel_share
        if filled[form] >= capacity or len(groups[form]) >= most:
            del filled[form]
            yield groups.pop(form)
    yield from groups.values()


def _product_blocks(rows: int, backend: Backend) -> list[slice]:
    """Cut rows into an even number of equal blocks, which threads can share evenly."""
    most_rows = GPU_ROWS if backend.device else CPU_ROWS
    count = 2 * math.ceil(rows / (2 * most_rows))
    size = math.ceil(rows / count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _points(features: Floats, formula: Formula, origin: Floats, blocks: list[slice]) -> Floats:
    """Return the rows (1, x − origin) that kernels take, with x the embedded features."""
    points = np.ones((len(features), 1 + len(origin)), dtype=origin.dtype)

    def fill(rows: slice) -> None:
        points[rows, 1:] = embed(features[rows], formula) - origin

    list(NUMPY.map(fill, blocks, len(origin)))
    return points


def _made_on_use(make_kernel: Callable[[], SharingKernel]) -> SharingKernel:
    return lambda points, white_points: make_kernel()(points, white_points)


def squared_distances(
    features: Floats,
    formula: Formula,
    models: Iterable[ClassModel],
    shared: Floats | None,
    classes: int,
    backend: Backend,
    advance: Advance,
) -> Floats:
    """Return the distances (samples, classes) to a stream of models, in the features' dtype."""
    count, feature_dim = features.shape
    dtype = np.float64 if features.dtype == np.float64 else np.float32
    blocks = _product_blocks(count, backend)
    models = iter(models)
    first = next(models)
    origin: Floats = first.prototype.astype(dtype)  # an origin among the data keeps its digits
    points = backend.put(_points(features, formula, origin, blocks))
    result = np.empty((count, classes), dtype=dtype)

    @cache
    def white_points() -> list[Array]:
        """Return the `whitened` points of each block."""
        whitening = backend.put(np.asarray(shared))
        return list(
            backend.map(lambda rows: whitened(points[rows], whitening), blocks, feature_dim)
        )

    def jobs() -> Iterator[tuple[SharingKernel, Array, list[int], slice]]:
        """Yield the work of each group of classes on each block of rows."""
        capacity = max(1, backend.group_size(feature_dim) / 8)
        for group in by_form(chain([first], models), capacity, MOST_IN_A_GROUP):
            members = list(group.values())
            # Blocks share a kernel. A single one leaves making it to its worker, as it costs most.
            make_kernel = partial(members[0].kernel, members, shared, origin, backend)
            kernel = make_kernel() if len(blocks) > 1 else _made_on_use(make_kernel)
            shares = any(member.shared for member in members)
            for place, rows in enumerate(blocks):
                yield kernel, white_points()[place] if shares else None, list(group), rows

    def work(job: tuple[SharingKernel, Array, list[int], slice]) -> int:
        """Write a job's distances into `result`, and return how many classes that finishes."""
        kernel, white, columns, rows = job
        with np.errstate(all="ignore"):
            result[rows, columns] = backend.get(kernel(points[rows], white))
        return len(columns) if rows is blocks[-1] else 0

    for done in backend.map(work, jobs(), feature_dim):
        advance(done)
    if not np.isfinite(result.max()):
        raise CannotFitError(
            "some distances are too large for float32", "scale the features down, or raise --gamma1"
        )
    return result


class Scorer:
    """Squared distances on the CPU from models that are unpacked once, for many small batches.

    It may be called from several threads.
    """

    def __init__(self, formula: Formula, models: list[ClassModel], shared: Floats | None) -> None:
        self.formula, self.classes = formula, len(models)
        self.origin = models[0].prototype.astype(np.float32)
        self.shared = shared if any(model.shared for model in models) else None
        self.kernels = []
        for group in by_form(models, 1):
            members = list(group.values())
            kernel = members[0].kernel(members, shared, self.origin, NUMPY)
            self.kernels.append((list(group), kernel))

    def __call__(self, features: Floats) -> Floats:
        """Return the distances (samples, classes) in float32."""
        points = np.ones((len(features), 1 + len(self.origin)), np.float32)
        points[:, 1:] = embed(features, self.formula) - self.origin
        white = None if self.shared is None else whitened(points, self.shared)
        result = np.empty((len(points), self.classes), np.float32)
        for columns, kernel in self.kernels:
            result[:, columns] = kernel(points, white)
        return result
