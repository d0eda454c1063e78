"""From a covariance to the factor of its inverse. All functions take stacks (..., D, D)."""

import numpy as np

from fecam_cli.classifier.backend import Array, like, namespace

DIRECT_WIDTH = 32  # up to which LAPACK factors a matrix, and halving stops
SMALLEST_PIVOT = 1e-10  # relative to its variance; below this, an inverse is rounding noise


def _diagonal(matrices: Array) -> Array:
    return namespace(matrices).linalg.diagonal(matrices)


def shrinkage_terms(trace: Array, total: Array, feature_dim: int) -> tuple[Array, Array]:
    """Return V1 and V2, the means of a covariance's diagonal and of its other entries.

    `trace` is the sum of the diagonal, and `total` the sum of all entries.
    """
    off_diagonal_entries = max(1, feature_dim * (feature_dim - 1))
    return trace / feature_dim, (total - trace) / off_diagonal_entries


def shrink(covariance: Array, gamma1: float, gamma2: float) -> Array:
    """Shrink a covariance by equation 8: Σ + γ1·V1·I + γ2·V2·(11ᵀ − I)."""
    feature_dim = covariance.shape[-1]
    v1, v2 = shrinkage_terms(_diagonal(covariance).sum(-1), covariance.sum((-2, -1)), feature_dim)
    shrunk = covariance + gamma2 * v2[..., None, None]
    index = like(np.arange(feature_dim), covariance)
    shrunk[..., index, index] = _diagonal(covariance) + gamma1 * v1[..., None]
    return shrunk


def correlation(covariance: Array) -> Array:
    """Normalize a covariance by equation 7: Σ(i, j) / √(Σ(i, i)·Σ(j, j)).

    A dimension with no variance stays at 0.
    """
    variances = _diagonal(covariance)
    scales = namespace(covariance).where(variances > 0, variances, 1.0) ** -0.5
    scaled = covariance * scales[..., :, None]
    scaled *= scales[..., None, :]
    return scaled


def _invert_cholesky(matrix: Array, out: Array) -> None:
    """Write the inverse Cholesky factor into `out`, by halving: products outrun LAPACK."""
    xp = namespace(matrix)
    if matrix.shape[-1] <= DIRECT_WIDTH:
        out[...] = xp.tril(xp.linalg.inv(xp.linalg.cholesky(matrix)))
        return
    half = matrix.shape[-1] // 2
    top = out[..., :half, :half]
    bottom = out[..., half:, half:]
    _invert_cholesky(matrix[..., :half, :half], top)
    below = matrix[..., half:, :half] @ top.mT
    _invert_cholesky(matrix[..., half:, half:] - below @ below.mT, bottom)
    out[..., half:, :half] = bottom @ (-below @ top)


def whitening(covariance: Array) -> Array | None:
    """Return the lower triangular F with FᵀF = Σ⁻¹, or None if any Σ is not positive definite."""
    xp = namespace(covariance)
    factor = xp.zeros_like(covariance)
    try:
        _invert_cholesky(covariance, factor)
    except xp.linalg.LinAlgError:
        return None
    is_well_conditioned = (
        _diagonal(factor) ** 2 * _diagonal(covariance) < 1 / SMALLEST_PIVOT
    ).all()
    return factor if is_well_conditioned else None


def unit_determinant(factor: Array) -> Array:
    """Return the whitening factor of Σ / det(Σ)^(1/D), given that of Σ."""
    xp = namespace(factor)
    return factor / xp.exp(xp.log(_diagonal(factor)).mean(-1))[..., None, None]


def normalized_whitening(covariance: Array, normalize: str) -> Array | None:
    """Return the `whitening` of a covariance that is normalized as `--normalize` says."""
    if normalize == "correlation":
        return whitening(correlation(covariance))
    factor = whitening(covariance)
    if factor is not None and normalize == "determinant":
        return unit_determinant(factor)
    return factor
