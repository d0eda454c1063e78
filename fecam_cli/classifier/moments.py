"""What is kept of a class's samples: their count, mean and scatter. Moments merge exactly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Backend, Floats
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.transforms import check_tukey, tukey, unit
from fecam_cli.classifier.triangles import pack, unpack_symmetric
from fecam_cli.errors import CannotFitError

ROUNDING = 1e-24  # a variance this far below the squared mean is float64's rounding
SUBTRACTION_NOISE = (
    1e-9  # of a scatter, below which a direction is what subtracting left of another
)
NEGLIGIBLE_CUT = 1e-5  # of a scatter, below which a residual is the rounding of float32 rows
LARGEST_FEATURE = 1e15  # beyond this, a squared distance would overflow float32


@dataclass(frozen=True, kw_only=True)
class Moments:
    """The count, mean and scatter of some features x, with t = T(x) their transform.

    The scatter Σ(t − center)(t − center)ᵀ is held as a packed matrix, or for few samples as a
    factor. Where the samples do not vary, both are None.
    """

    count: int
    mean: Floats  # (D,) of x
    center: Floats  # (D,) of t
    scatter: Floats | None = None  # packed
    scatter_factor: Floats | None = None  # (rank, D) R, for few samples: the scatter is RᵀR
    residual: Floats | None = None  # (D,) the diagonal of what `truncated` has cut from it

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Moments":
        """Return the moments that a record of `stats.h5` holds."""
        return Moments(
            count=int(record["count"]),
            mean=record["mean"],
            center=record["center"],
            scatter=record.get("scatter"),
            scatter_factor=record.get("root"),
            residual=record.get("residual"),
        )

    def record(self) -> dict[str, Any]:
        """Return the fields under the names that `stats.h5` has for them."""
        stored_names = {"scatter_factor": "root"}
        return {stored_names.get(name, name): value for name, value in vars(self).items()}

    @property
    def feature_dim(self) -> int:
        return len(self.mean)

    @property
    def degrees_of_freedom(self) -> int:
        """The divisor of the covariance."""
        return max(self.count - 1, 1)

    @property
    def scatter_rows(self) -> Floats:
        """`scatter_factor` in float64, with no rows if there is none."""
        if self.scatter_factor is None:
            return np.zeros((0, self.feature_dim))
        return self.scatter_factor.astype(np.float64, copy=False)

    @property
    def is_truncated(self) -> bool:
        """Whether `truncated` has cut directions in which the samples really vary."""
        if self.residual is None:
            return False
        total = self.variances().sum() * self.degrees_of_freedom
        return bool(self.residual.sum() > NEGLIGIBLE_CUT * total)

    def packed(self) -> Floats:
        """Return the scatter as a packed matrix, whichever form it is held in."""
        if self.scatter is not None:
            return self.scatter
        cut = 0 if self.residual is None else np.diag(self.residual)
        return pack(self.scatter_rows.T @ self.scatter_rows + cut)

    def covariance(self) -> Floats:
        return unpack_symmetric(self.packed()) / self.degrees_of_freedom

    def variances(self) -> Floats:
        """Return the diagonal of the covariance, without making the matrix."""
        if self.scatter is not None:
            ends_of_rows = np.arange(1, self.feature_dim + 1).cumsum() - 1  # in the packing
            return self.scatter[ends_of_rows] / self.degrees_of_freedom
        cut = 0 if self.residual is None else self.residual
        return ((self.scatter_rows**2).sum(axis=0) + cut) / self.degrees_of_freedom

    def scaled(self, factor: float) -> "Moments":
        """Return a copy with `factor` times the scatter."""

        def times(scale: float, array: Floats | None) -> Floats | None:
            return None if array is None else scale * array

        return replace(
            self,
            scatter=times(factor, self.scatter),
            scatter_factor=times(factor**0.5, self.scatter_factor),
            residual=times(factor, self.residual),
        )

    def subsampled(self, count: int) -> "Moments":
        """Return the moments that `count` of these samples would have, on average."""
        return replace(self.scaled((count - 1) / self.degrees_of_freedom), count=count)

    def truncated(self, rank: int | None) -> "Moments":
        """Return a copy with only the `rank` widest directions, and the diagonal of the rest."""
        rows = self.scatter_rows  # orthogonal, and rising in length
        if rank is None or (self.scatter is None and len(rows) <= rank):
            return self
        if self.scatter is not None:
            values, vectors = np.linalg.eigh(unpack_symmetric(self.scatter))
            rows = vectors.T * values.clip(min=0)[:, None] ** 0.5
        residual = (rows[:-rank] ** 2).sum(axis=0)
        if self.residual is not None:
            residual = residual + self.residual
        widest = rows[-rank:].astype(np.float32)
        return replace(self, scatter=None, scatter_factor=widest, residual=residual)


def is_few(count: int, feature_dim: int) -> bool:
    """Return whether a class of this size costs less in low-rank form than as a matrix."""
    return 4 * count <= feature_dim


def _orthogonal_rows(rows: Floats, center: Floats) -> Floats | None:
    """Return orthogonal rows with the same scatter as `rows`, or None if it is only rounding.

    They keep nothing of the samples but that scatter. `center` gives the scale of the rounding.
    """
    values, vectors = np.linalg.eigh(rows @ rows.T)
    floor = max(1e-13 * values[-1], ROUNDING * len(rows) * float(center @ center))
    scatter_factor = vectors[:, values > floor].T @ rows
    return scatter_factor if len(scatter_factor) else None


def _without_rounding(moments: Moments) -> Moments:
    """Drop the scatter from the moments if it is only what rounding left of identical samples."""
    varies = moments.variances().sum() > ROUNDING * float(moments.center @ moments.center)
    return moments if varies else replace(moments, scatter=None)


def measure(name: str, features: Floats, space: Space, backend: Backend = NUMPY) -> Moments:
    """Return the untruncated moments of one class's features (samples, D). Errors give `name`."""
    x: Floats = features.astype(np.float64)
    check_tukey(x, space.power, f"class '{name}'")
    x = unit(x) if space.unit else x
    t = tukey(x, space.power)
    if not max(t.max(), -t.min()) < LARGEST_FEATURE:
        raise CannotFitError(
            f"class '{name}' has features above {LARGEST_FEATURE:g} after Tukey's transform",
            "scale them down, or change --tukey",
        )
    moments = Moments(count=len(x), mean=x.mean(axis=0), center=t.mean(axis=0))
    t -= moments.center
    if is_few(*x.shape) or (space.rank and len(x) < x.shape[1]):  # then quicker to truncate
        return replace(moments, scatter_factor=_orthogonal_rows(t, moments.center))
    centred = backend.put(t)
    return _without_rounding(replace(moments, scatter=backend.get(pack(centred.T @ centred))))


def _merge(a: Moments, b: Moments, between: Floats) -> Moments:
    """Return the moments of both sets of samples, adding the scatter of the rows `between`."""
    count = a.count + b.count
    mean = (a.count * a.mean + b.count * b.mean) / count
    center = (a.count * a.center + b.count * b.center) / count
    merged = Moments(count=count, mean=mean, center=center)
    residuals = [each.residual for each in (a, b) if each.residual is not None]
    if residuals or is_few(count, a.feature_dim):
        rows = np.concatenate([a.scatter_rows, b.scatter_rows, between])
        residual = np.sum(residuals, axis=0) if residuals else None
        return replace(merged, scatter_factor=_orthogonal_rows(rows, center), residual=residual)
    scatter = a.packed() + b.packed() + pack(between.T * between)
    return _without_rounding(replace(merged, scatter=scatter))


def merge_exactly(a: Moments, b: Moments) -> Moments:
    """Return the moments of both sets of samples together, by Chan's update."""
    weight = a.count * b.count / (a.count + b.count)
    return _merge(a, b, weight**0.5 * (a.center - b.center)[None])


def merge_halves(a: Moments, b: Moments) -> Moments:
    """Merge moments by the authors' CORe50 rule: means by count, covariances half and half.

    They average shrunk covariances, which is the same, since shrinkage is linear.
    """
    half = (a.count + b.count - 1) / 2
    return _merge(
        a.scaled(half / a.degrees_of_freedom),
        b.scaled(half / b.degrees_of_freedom),
        np.zeros((1, a.feature_dim)),
    )


def _scatter_in_basis(moments: Moments) -> tuple[Floats, Floats]:
    """Return orthonormal rows that span the scatter, and the scatter in their coordinates."""
    if moments.scatter is not None:
        return np.eye(moments.feature_dim), unpack_symmetric(moments.scatter)
    lengths = np.linalg.norm(moments.scatter_rows, axis=1)
    return moments.scatter_rows / lengths.clip(min=1e-300)[:, None], np.diag(lengths**2)


def _difference(whole: Moments, part: Moments) -> tuple[Moments, Floats]:
    """Return the count and the means of `whole` less `part`, and the row that merging them adds."""
    count = whole.count - part.count
    mean = (whole.count * whole.mean - part.count * part.mean) / count
    center = (whole.count * whole.center - part.count * part.center) / count
    between = (count * part.count / whole.count) ** 0.5 * (center - part.center)
    return Moments(count=count, mean=mean, center=center), between


def subtract_quickly(whole: Moments, part: Moments) -> Moments:
    """Like `subtract`, but a scatter matrix keeps the rounding that is left of the part."""
    if whole.scatter is None:
        return subtract(whole, part)
    rest, between = _difference(whole, part)
    scatter = whole.scatter - part.packed() - pack(np.outer(between, between))
    matrix = unpack_symmetric(scatter)
    matrix[np.diag_indices(whole.feature_dim)] += SUBTRACTION_NOISE * matrix.trace()
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:  # a variance is negative, as `whole` came from an inexact merge
        return subtract(whole, part)
    return replace(rest, scatter=scatter)


def subtract(whole: Moments, part: Moments) -> Moments:
    """Return the moments of the samples in `whole` but not in `part`, undoing `merge_exactly`."""
    rest, between = _difference(whole, part)
    count = rest.count
    basis, scatter = _scatter_in_basis(whole)
    part_rows = np.vstack([part.scatter_rows, between]) @ basis.T
    removed = part_rows.T @ part_rows
    if part.scatter is not None:
        removed += basis @ unpack_symmetric(part.scatter) @ basis.T
    values, vectors = np.linalg.eigh(scatter - removed)
    # Features that are computed again differ by their rounding, which leaves a little of the part.
    kept = values > SUBTRACTION_NOISE * scatter.trace()
    kept &= np.arange(len(values)) > len(values) - count  # n samples vary in n − 1 directions
    rows = (vectors[:, kept] * values[kept] ** 0.5).T @ basis

    if whole.residual is not None and count > 1:
        whole_diagonal = whole.variances() * whole.degrees_of_freedom
        part_diagonal = part.variances() * part.degrees_of_freedom
        residual = whole_diagonal - part_diagonal - between**2 - (rows**2).sum(axis=0)
        rest = replace(rest, residual=residual.clip(min=0))
    if not len(rows):
        return rest
    if whole.scatter is not None and not is_few(count, whole.feature_dim):
        return replace(rest, scatter=pack(rows.T @ rows))
    return replace(rest, scatter_factor=rows)


MERGES = {"exact": merge_exactly, "halves": merge_halves}
