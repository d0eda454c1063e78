"""Squared Mahalanobis distances from many samples to many classes, as matrix products."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import NUMPY, Array, Backend, Floats, namespace
from fecam_cli.methods.model import Classifier, ClassModel
from fecam_cli.methods.transforms import embed
from fecam_cli.methods.triangles import unpack_lower

# Takes points (rows, 1 + D), each a 1 and then its coordinates. Gives distances (rows, classes).
Kernel = Callable[[Array], Array]

PANEL = 64
CPU_ROWS, CPU_CLASSES, GPU_ROWS = 2048, 8, 8192
LOW_RANK_CLASSES, LOW_RANK_DIRECTIONS = 128, 1024


def _dense_kernel(
    models: list[ClassModel], origin: Floats, dtype: type, backend: Backend
) -> Kernel:
    """‖F(x − μ)‖², in half the flops of a full product.

    Rows k to k + 64 of a triangular F read only the first k + 64 coordinates. That panel of all
    the classes makes one product, and the points' leading 1 subtracts Fμ on the way.
    """
    factors = unpack_lower(backend.put(np.stack([m.factor for m in models], dtype=dtype)))  # type: ignore[misc]
    offsets = backend.put(np.stack([origin - m.prototype for m in models], dtype=dtype))
    xp, biases = namespace(factors), factors @ offsets[:, :, None]
    panels = [
        xp.concatenate([biases[:, k : k + PANEL], factors[:, k : k + PANEL, : k + PANEL]], axis=2)
        for k in range(0, len(origin), PANEL)
    ]
    panels = [panel.reshape(-1, panel.shape[-1]) for panel in panels]

    def kernel(points: Array) -> Array:
        total = 0
        for panel in panels:
            y = (points[:, : panel.shape[1]] @ panel.T).reshape(len(points), len(models), -1)
            total += xp.linalg.vecdot(y, y)
        return total

    return kernel


def _low_rank_kernel(
    models: list[ClassModel], origin: Floats, shared: Floats | None, backend: Backend
) -> Kernel:
    """δᵀPδ expanded to xᵀPx − 2xᵀPμ + μᵀPμ. The terms nearly cancel, so this is float64."""
    width = len(origin)
    centres = np.stack([model.prototype - origin for model in models])
    diagonals = np.stack([np.zeros(width) if m.diagonal is None else m.diagonal for m in models])
    shares = np.array([model.shared or 0.0 for model in models])
    pulls = diagonals * centres  # Pμ, less the directions' part
    if shared is not None:
        pulls += shares[:, None] * (centres @ shared.T @ shared)
    linear = np.column_stack([np.vecdot(pulls, centres), -2 * pulls])

    rows, blocks = [np.zeros((0, 1 + width))], [np.zeros((0, len(models)))]
    for index, model in enumerate(models):
        if model.directions is not None and model.weights is not None:
            rows.append(np.column_stack([-model.directions @ centres[index], model.directions]))
            blocks.append(np.outer(model.weights, np.arange(len(models)) == index))
    any_diagonal = diagonals.any()
    linear, directions, weights, diagonals, shares = map(
        backend.put, (linear, np.concatenate(rows), np.concatenate(blocks), diagonals, shares)
    )
    whitening = None if shared is None else backend.put(shared)

    def kernel(points: Array) -> Array:
        xp = namespace(points)
        points = xp.asarray(points, dtype=xp.float64)
        total = points @ linear.T + (points @ directions.T) ** 2 @ weights
        if any_diagonal:
            total += points[:, 1:] ** 2 @ diagonals.T
        if whitening is not None:
            whitened = points[:, 1:] @ whitening.T
            total += xp.linalg.vecdot(whitened, whitened)[:, None] * shares
        return total.clip(min=0)

    return kernel


def _alike(models: Iterable[ClassModel], dense_size: int) -> Iterator[dict[int, ClassModel]]:
    """Groups of models that one kernel can take, by column."""
    dense: dict[int, ClassModel] = {}
    low_rank: dict[int, ClassModel] = {}
    rank = 0
    for column, model in enumerate(models):
        (low_rank if model.factor is None else dense)[column] = model
        rank += 0 if model.weights is None else len(model.weights)
        if len(dense) == dense_size:
            yield dense
            dense = {}
        if len(low_rank) == LOW_RANK_CLASSES or rank >= LOW_RANK_DIRECTIONS:
            yield low_rank
            low_rank, rank = {}, 0
    yield from filter(None, (dense, low_rank))


def distances(
    classifier: Classifier,
    features: Floats,
    classes: int,
    backend: Backend = NUMPY,
    advance: Callable[[int], None] = lambda _: None,
) -> Floats:
    """(samples, classes) in the features' precision. `advance` is told of each class done."""
    count, width = features.shape
    dtype = np.float64 if features.dtype == np.float64 else np.float32
    pairs = math.ceil(count / (2 * (GPU_ROWS if backend.device else CPU_ROWS)))
    step = math.ceil(count / (2 * pairs))  # equal blocks, which threads can share evenly
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    models = iter(classifier.models)
    first = next(models)
    origin = first.prototype  # measuring from among the data keeps float32's digits

    host = np.ones((count, 1 + width), dtype=dtype)

    def place(rows: slice) -> None:
        host[rows, 1:] = embed(features[rows], classifier.formula) - origin

    list(NUMPY.map(place, blocks, width))
    points, result = backend.put(host), np.empty((count, classes), dtype=dtype)

    def jobs() -> Iterator[tuple[Kernel, list[int], slice]]:
        for group in _alike(chain([first], models), max(CPU_CLASSES, backend.group_size(width))):
            members = list(group.values())
            if members[0].factor is None:
                kernel = _low_rank_kernel(members, origin, classifier.shared, backend)
            else:
                kernel = _dense_kernel(members, origin, dtype, backend)
            yield from ((kernel, list(group), rows) for rows in blocks)

    def work(job: tuple[Kernel, list[int], slice]) -> int:
        kernel, columns, rows = job
        with np.errstate(all="ignore"):
            result[rows, columns] = backend.get(kernel(points[rows]))
        return len(columns) if rows is blocks[-1] else 0

    for done in backend.map(work, jobs(), width):
        advance(done)
    if not np.isfinite(result).all():
        raise FecamError(
            "some distances are too large for float32: scale the features down, or raise --gamma1"
        )
    return result
