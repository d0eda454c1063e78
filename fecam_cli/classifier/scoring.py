"""Squared Mahalanobis distances from many samples to many classes, as matrix products."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Array, Backend, Floats, namespace
from fecam_cli.classifier.forms import ClassModel, SharingKernel
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.transforms import embed
from fecam_cli.errors import FecamError

CPU_ROWS, GPU_ROWS = 2048, 8192  # of one product
FLOATS_PER_BLOCK = 20_000_000

Advance = Callable[[int], None]  # is told of each further number of classes that are done


def row_blocks(rows: int, classes: int, feature_dim: int, backend: Backend = NUMPY) -> list[slice]:
    """Equal blocks of rows whose features and distances take a bounded memory.

    Large class models are read again for each block, so one is never too small to repay that.
    """
    most = max(FLOATS_PER_BLOCK // (classes + 2 * feature_dim), CPU_ROWS)
    count = math.ceil(rows / (8 * most if backend.device else most))
    return [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]


def by_form(models: Iterable[ClassModel], capacity: float) -> Iterator[dict[int, Any]]:
    """Groups of models of one form, by column. A group is closed when its loads fill `capacity`."""
    groups, loads = defaultdict[type, dict[int, Any]](dict), defaultdict[type, float](float)
    for column, model in enumerate(models):
        form = type(model)
        groups[form][column] = model
        loads[form] += model.load
        if loads[form] >= capacity:
            del loads[form]
            yield groups.pop(form)
    yield from groups.values()


def squared_distances(
    features: Floats,
    formula: Formula,
    models: Iterable[ClassModel],
    shared: Floats | None,
    classes: int,
    backend: Backend,
    advance: Advance,
) -> Floats:
    """The distances (samples, classes) to a stream of models, in the features' precision."""
    count, feature_dim = features.shape
    dtype = np.float64 if features.dtype == np.float64 else np.float32
    pairs = math.ceil(count / (2 * (GPU_ROWS if backend.device else CPU_ROWS)))
    step = math.ceil(count / (2 * pairs))  # equal blocks, which threads can share evenly
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    models = iter(models)
    first = next(models)
    origin: Floats = first.prototype.astype(dtype)  # an origin among the data keeps its digits

    host = np.ones((count, 1 + feature_dim), dtype=dtype)

    def place(rows: slice) -> None:
        host[rows, 1:] = embed(features[rows], formula) - origin

    list(NUMPY.map(place, blocks, feature_dim))
    points, result = backend.put(host), np.empty((count, classes), dtype=dtype)

    @cache
    def shared_norms() -> Array:
        """‖S(x − origin)‖² of each point."""
        xp, whitening = namespace(points), backend.put(np.asarray(shared))

        def norms(rows: slice) -> Array:
            whitened = xp.asarray(points[rows, 1:], dtype=xp.float64) @ whitening.T
            return xp.linalg.vecdot(whitened, whitened)

        return xp.concatenate(list(backend.map(norms, blocks, feature_dim)))

    def jobs() -> Iterator[tuple[SharingKernel, Array, list[int], slice]]:
        for group in by_form(chain([first], models), max(1, backend.group_size(feature_dim) / 8)):
            members = list(group.values())
            kernel = members[0].kernel(members, shared, origin, backend)
            norms = shared_norms() if any(m.shared for m in members) else 0 * points[:, 0]
            yield from ((kernel, norms, list(group), rows) for rows in blocks)

    def work(job: tuple[SharingKernel, Array, list[int], slice]) -> int:
        kernel, norms, columns, rows = job
        with np.errstate(all="ignore"):
            result[rows, columns] = backend.get(kernel(points[rows], norms[rows]))
        return len(columns) if rows is blocks[-1] else 0

    for done in backend.map(work, jobs(), feature_dim):
        advance(done)
    if not np.isfinite(result.max()):
        raise FecamError(
            "some distances are too large for float32: scale the features down, or raise --gamma1"
        )
    return result


class Scorer:
    """The same distances on the CPU, from models that are unpacked once, for many small batches.

    It may be called from several threads.
    """

    def __init__(self, formula: Formula, models: list[ClassModel], shared: Floats | None) -> None:
        self.formula, self.classes = formula, len(models)
        self.origin = models[0].prototype.astype(np.float32)
        self.shared = shared if any(model.shared for model in models) else None
        self.kernels = []
        for group in by_form(models, 1):
            members = list(group.values())
            self.kernels.append(
                (list(group), members[0].kernel(members, shared, self.origin, NUMPY))
            )

    def __call__(self, features: Floats) -> Floats:
        points = np.ones((len(features), 1 + len(self.origin)), np.float32)
        points[:, 1:] = embed(features, self.formula) - self.origin
        whitened = points[:, :0] if self.shared is None else points[:, 1:] @ self.shared.T
        result, norms = np.empty((len(points), self.classes), np.float32), (whitened**2).sum(axis=1)
        for columns, kernel in self.kernels:
            result[:, columns] = kernel(points, norms)
        return result
