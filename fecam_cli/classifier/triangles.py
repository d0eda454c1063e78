"""Symmetric and triangular matrices, packed as the rows of their lower triangle."""

from functools import lru_cache
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from fecam_cli.classifier.backend import Array, like, namespace


@lru_cache(maxsize=2)
def _indices(feature_dim: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices that pack a flattened matrix, and those that unpack it again."""
    rows, columns = np.tril_indices(feature_dim)
    places = np.empty((feature_dim, feature_dim), dtype=np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return rows * feature_dim + columns, places.ravel()


def _take(flat: Array, indices: NDArray[np.intp]) -> Array:
    """Return `flat[..., indices]`, for an array of either library."""
    if isinstance(flat, np.ndarray):
        return flat.take(indices, axis=-1, mode="clip")  # several times faster than indexing
    return flat[..., like(indices, flat)]


def pack(matrices: Array) -> Array:
    """Return the lower triangles of matrices (..., D, D) as (..., D(D + 1)/2)."""
    packing, _ = _indices(matrices.shape[-1])
    return _take(matrices.reshape(*matrices.shape[:-2], -1), packing)


def unpack_symmetric(packed: Array) -> Array:
    """Return the symmetric matrices (..., D, D) that have these lower triangles."""
    feature_dim = isqrt(2 * packed.shape[-1])
    _, unpacking = _indices(feature_dim)
    return _take(packed, unpacking).reshape(*packed.shape[:-1], feature_dim, feature_dim)


def unpack_lower(packed: Array) -> Array:
    """Return the lower triangular matrices (..., D, D) that were packed."""
    return namespace(packed).tril(unpack_symmetric(packed))
