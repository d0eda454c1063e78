"""The forms of a class model. Each alone knows how it is scored, stored and exported.

The distance to a class is δᵀPδ, with δ a point less the prototype and P the precision. A form's
fields are its record in `stats.h5`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fecam_cli.classifier.backend import Array, Backend, Floats, namespace, padded
from fecam_cli.classifier.triangles import unpack_lower

Kernel = Callable[[Array], Array]  # from points to distances (points, classes)
# The same, given the `whitened` points too: they are a product that all kernels have in common.
SharingKernel = Callable[[Array, Array], Array]
Constant = Callable[[Floats], Array]  # puts an array into a traced graph

PANEL = 64  # rows of a triangular factor in one product


def whitened(points: Array, shared: Array) -> Array:
    """Turn points (1, x − origin) into rows (‖w‖², 1, w) in float64, with w = S(x − origin)."""
    xp = namespace(points)
    exact = xp.asarray(points, dtype=xp.float64)
    w = exact[:, 1:] @ shared.T
    return xp.concatenate([xp.linalg.vecdot(w, w)[:, None], exact[:, :1], w], 1)


@dataclass(frozen=True, kw_only=True)
class FullFactor:
    """A class model whose precision is P = FᵀF, for a full triangular factor F."""

    prototype: Floats  # (D,)
    factor: Floats  # F: lower triangular, packed, float32

    shared: ClassVar[None] = None  # it has no share of S
    kernel_share: ClassVar[float] = 1 / 8  # the share of one CPU kernel that a class fills

    def precision(self, shared: Floats | None) -> Floats:
        """Return the precision matrix P, (D, D)."""
        factor = unpack_lower(self.factor).astype(np.float64)
        return factor.T @ factor

    @classmethod
    def kernel(
        cls, models: Sequence[Self], shared: Floats | None, origin: Floats, backend: Backend
    ) -> SharingKernel:
        """Return a function from points (1, x − origin) to their distances ‖F(x − μ)‖².

        It takes half the flops of a full product. Rows k to k + 64 of a triangular F read only the
        first k + 64 coordinates. That panel of all the classes makes one product, and the points'
        leading 1 subtracts Fμ on the way.
        """
        dtype = origin.dtype
        factors = unpack_lower(backend.put(np.stack([m.factor for m in models], dtype=dtype)))
        offsets = backend.put(np.stack([origin - m.prototype for m in models], dtype=dtype))
        xp = namespace(factors)
        biases = factors @ offsets[:, :, None]  # F(origin − μ): (classes, D, 1)
        panels = [
            xp.concatenate([biases[:, k : k + PANEL], factors[:, k : k + PANEL, : k + PANEL]], 2)
            for k in range(0, len(origin), PANEL)
        ]
        panels = [panel.reshape(-1, panel.shape[-1]) for panel in panels]

        def kernel(points: Array, white_points: Array) -> Array:
            total = 0
            for panel in panels:
                y = (points[:, : panel.shape[1]] @ panel.T).reshape(len(points), len(models), -1)
                total += xp.linalg.vecdot(y, y)
            return total

        return kernel

    @classmethod
    def graph(cls, models: Sequence[Self], shared: Floats | None, constant: Constant) -> Kernel:
        """Return a function from points to distances, in plain float32 steps that ONNX has."""
        prototypes = constant(np.stack([m.prototype for m in models])[:, None])
        factors = constant(np.stack([unpack_lower(m.factor).T for m in models]))

        def graph(points: Array) -> Array:
            white = (points - prototypes) @ factors  # (classes, points, D)
            return (white**2).sum(2).T

        return graph


@dataclass(frozen=True, kw_only=True)
class LowRank:
    """A class model whose precision is a sum of up to three cheap terms.

    P = diag(diagonal) + shared·SᵀS + directionsᵀ·diag(weights)·directions
    """

    prototype: Floats  # (D,)
    diagonal: Floats | None = None  # (D,)
    shared: float | None = None  # the weight of S, the one matrix that all classes share
    directions: Floats | None = None  # (rank, D)
    weights: Floats | None = None  # (rank,)

    @property
    def kernel_share(self) -> float:
        """The share of one CPU kernel that the class fills. A kernel takes 1,024 directions."""
        rank = 0 if self.weights is None else len(self.weights)
        return max(8, rank) / 1024

    def _parts(self) -> tuple[Floats, float, Floats, Floats]:
        """Return the diagonal, the weight of S, the directions and their weights.

        One that the model lacks is zero or empty.
        """
        diagonal = np.zeros_like(self.prototype) if self.diagonal is None else self.diagonal
        if self.directions is None or self.weights is None:
            return diagonal, self.shared or 0.0, np.zeros((0, len(diagonal))), np.zeros(0)
        return diagonal, self.shared or 0.0, self.directions, self.weights

    def precision(self, shared: Floats | None) -> Floats:
        """Return the precision matrix P, (D, D)."""
        diagonal, share, directions, weights = self._parts()
        own = np.diag(diagonal) + directions.T * weights @ directions
        return own if shared is None else own + share * shared.T @ shared

    @classmethod
    def kernel(
        cls, models: Sequence[Self], shared: Floats | None, origin: Floats, backend: Backend
    ) -> SharingKernel:
        """Return a function from points (1, x − origin) to their distances xᵀPx − 2xᵀPμ + μᵀPμ.

        The terms nearly cancel, so they are taken in float64. Beside S, a class's directions are a
        small correction, so they take the points' precision.
        """
        dtype = np.float64 if shared is None else origin.dtype
        diagonals, shares, directions, weights = zip(*(m._parts() for m in models), strict=True)
        centres = np.stack([model.prototype - origin for model in models])
        by_diagonal = by_shared = None
        if any(model.diagonal is not None for model in models):
            p_mu = diagonals * centres
            # (classes, 1 + D): gives μᵀPμ − 2xᵀPμ
            linear = np.column_stack([np.vecdot(p_mu, centres), -2 * p_mu])
            by_diagonal = backend.put(linear), backend.put(np.array(diagonals))
        if shared is not None and any(shares):
            white = centres @ shared.T
            # (classes, 2 + D): gives ‖Sx‖² + ‖Sμ‖² − 2(Sx)ᵀSμ, times the class's share
            terms = np.column_stack([np.ones(len(models)), np.vecdot(white, white), -2 * white])
            by_shared = backend.put(np.array(shares)[:, None] * terms)
        rows = np.concatenate(directions)
        owners = np.repeat(np.arange(len(models)), [len(each) for each in weights])  # of each row
        # (directions, 1 + D): gives x − μ along each direction
        offsets = np.concatenate([v @ -mu for v, mu in zip(directions, centres, strict=True)])
        projection = backend.put(np.concatenate([offsets[:, None], rows], 1, dtype=dtype))
        # (directions, classes): weighs the square of each, and adds it to its class
        membership = np.eye(len(models))[owners]
        mixing = backend.put((np.concatenate(weights)[:, None] * membership).astype(dtype))

        def kernel(points: Array, white_points: Array) -> Array:
            xp = namespace(points)
            if shared is None or by_diagonal:
                exact = xp.asarray(points, dtype=xp.float64)
            projected = (exact if shared is None else points) @ projection.T
            projected *= projected
            total = projected @ mixing
            if by_diagonal:
                linear, diagonal = by_diagonal
                total = total + exact @ linear.T + exact[:, 1:] ** 2 @ diagonal.T
            if by_shared is not None:
                total = total + white_points @ by_shared.T
            return total.clip(min=0)

        return kernel

    @classmethod
    def graph(cls, models: Sequence[Self], shared: Floats | None, constant: Constant) -> Kernel:
        """Return a function from points to distances, in plain float32 steps that ONNX has."""
        diagonals, shares, directions, weights = zip(*(m._parts() for m in models), strict=True)
        prototypes = constant(np.stack([m.prototype for m in models])[:, None])
        diagonal = constant(np.stack(diagonals)[:, None])  # (classes, 1, D)
        share = constant(np.array(shares)[:, None])  # (classes, 1)
        projection = constant(padded(directions).mT)  # (classes, D, rank)
        weight = constant(padded(weights)[:, None])  # (classes, 1, rank)
        whitening = None if shared is None else constant(shared.T)

        def graph(points: Array) -> Array:
            deltas = points - prototypes  # (classes, points, D)
            total = (deltas**2 * diagonal).sum(2) + ((deltas @ projection) ** 2 * weight).sum(2)
            if whitening is not None:
                total = total + share * ((points @ whitening - prototypes @ whitening) ** 2).sum(2)
            return total.clip(min=0).T

        return graph


ClassModel = FullFactor | LowRank


def model_from_record(record: Mapping[str, Any]) -> ClassModel:
    """Return the class model that a record of `stats.h5` holds, in the form that it has."""
    fields = {name: value for name, value in record.items() if value is not None}
    return FullFactor(**fields) if "factor" in fields else LowRank(**fields)
