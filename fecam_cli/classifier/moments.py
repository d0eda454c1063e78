"""What is kept of a class's samples: their count, mean and scatter. Moments merge exactly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Backend, Floats
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.transforms import check_tukey, tukey, unit
from fecam_cli.classifier.triangles import pack, unpack_symmetric
from fecam_cli.errors import FecamError

ROUNDING = 1e-24  # a variance this far below the squared mean is float64's rounding
LEFT_OVER = 1e-9  # of a scatter, below which a direction is what subtracting left of another
NEGLIGIBLE_CUT = 1e-5  # of a scatter, below which a residual is the rounding of float32 rows
LARGEST = 1e15  # beyond this, a squared distance would overflow float32


@dataclass(frozen=True, kw_only=True)
class Moments:
    """The scatter Σ(t − center)(t − center)ᵀ of t = T(x) is held in one of two forms."""

    count: int
    mean: Floats  # (D,) of x
    center: Floats  # (D,) of t
    scatter: Floats | None = None  # packed
    scatter_factor: Floats | None = None  # (rank, D) R, for few samples: the scatter is RᵀR
    residual: Floats | None = None  # (D,) the diagonal of what `truncated` has cut from it

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Moments":
        return Moments(
            count=int(record["count"]),
            mean=record["mean"],
            center=record["center"],
            scatter=record.get("scatter"),
            scatter_factor=record.get("root"),
            residual=record.get("residual"),
        )

    def record(self) -> dict[str, Any]:
        """The fields under the names that `stats.h5` has for them."""
        return {"root" if key == "scatter_factor" else key: v for key, v in vars(self).items()}

    @property
    def feature_dim(self) -> int:
        return len(self.mean)

    @property
    def degrees_of_freedom(self) -> int:
        """The divisor of the covariance."""
        return max(self.count - 1, 1)

    @property
    def scatter_rows(self) -> Floats:
        """`scatter_factor`, with no rows where the samples do not vary."""
        rows = (
            np.zeros((0, self.feature_dim)) if self.scatter_factor is None else self.scatter_factor
        )
        return rows.astype(np.float64, copy=False)

    @property
    def is_truncated(self) -> bool:
        """Whether `truncated` has cut directions in which the samples really vary."""
        if self.residual is None:
            return False
        total = self.variances().sum() * self.degrees_of_freedom
        return bool(self.residual.sum() > NEGLIGIBLE_CUT * total)

    def packed(self) -> Floats:
        if self.scatter is not None:
            return self.scatter
        cut = 0 if self.residual is None else np.diag(self.residual)
        return pack(self.scatter_rows.T @ self.scatter_rows + cut)

    def covariance(self) -> Floats:
        return unpack_symmetric(self.packed()) / self.degrees_of_freedom

    def variances(self) -> Floats:
        if self.scatter is None:
            cut = 0 if self.residual is None else self.residual
            return ((self.scatter_rows**2).sum(axis=0) + cut) / self.degrees_of_freedom
        return (
            self.scatter[np.arange(1, self.feature_dim + 1).cumsum() - 1] / self.degrees_of_freedom
        )

    def scaled(self, factor: float) -> "Moments":
        """The same, with `factor` times the scatter."""
        scales = {"scatter": factor, "scatter_factor": factor**0.5, "residual": factor}
        held = ((name, getattr(self, name), scale) for name, scale in scales.items())
        return replace(self, **{name: scale * old for name, old, scale in held if old is not None})

    def thinned(self, count: int) -> "Moments":
        """The moments that so many of these samples would have, on average."""
        return replace(self.scaled((count - 1) / self.degrees_of_freedom), count=count)

    def truncated(self, rank: int | None) -> "Moments":
        """The same, with only the `rank` widest directions, and the diagonal of all the others."""
        rows = self.scatter_rows  # orthogonal, and rising in length
        if rank is None or (self.scatter is None and len(rows) <= rank):
            return self
        if self.scatter is not None:
            values, vectors = np.linalg.eigh(unpack_symmetric(self.scatter))
            rows = vectors.T * values.clip(min=0)[:, None] ** 0.5
        return replace(
            self,
            scatter=None,
            scatter_factor=rows[-rank:].astype(np.float32),
            residual=(rows[:-rank] ** 2).sum(axis=0)
            + (0 if self.residual is None else self.residual),
        )


def is_few(count: int, feature_dim: int) -> bool:
    """Whether a class of this size costs less in low-rank form than as a matrix."""
    return 4 * count <= feature_dim


def _principal(rows: Floats, center: Floats) -> Floats | None:
    """Orthogonal rows with the same scatter, which keep nothing of the samples but that."""
    values, vectors = np.linalg.eigh(rows @ rows.T)
    floor = max(1e-13 * values[-1], ROUNDING * len(rows) * float(center @ center))
    scatter_factor = vectors[:, values > floor].T @ rows
    return scatter_factor if len(scatter_factor) else None


def _without_rounding(moments: Moments) -> Moments:
    """The moments, less a scatter that is only what rounding left of identical samples."""
    varies = moments.variances().sum() > ROUNDING * float(moments.center @ moments.center)
    return moments if varies else replace(moments, scatter=None)


def measure(name: str, features: Floats, space: Space, backend: Backend = NUMPY) -> Moments:
    """The moments of one class's features (samples, D), untruncated. Errors give its `name`."""
    x: Floats = features.astype(np.float64)
    check_tukey(x, space.power, f"class '{name}'")
    x = unit(x) if space.unit else x
    t = tukey(x, space.power)
    if not max(t.max(), -t.min()) < LARGEST:
        raise FecamError(
            f"class '{name}' has features above {LARGEST:g} after Tukey's transform: "
            "scale them down, or change --tukey"
        )
    moments = Moments(count=len(x), mean=x.mean(axis=0), center=t.mean(axis=0))
    t -= moments.center
    if is_few(*x.shape) or (space.rank and len(x) < x.shape[1]):  # then quicker to truncate
        return replace(moments, scatter_factor=_principal(t, moments.center))
    centred = backend.put(t)
    return _without_rounding(replace(moments, scatter=backend.get(pack(centred.T @ centred))))


def _joined(a: Moments, b: Moments, between: Floats) -> Moments:
    """Both sets of samples, with the scatter of both plus that of the rows `between`."""
    count = a.count + b.count
    mean = (a.count * a.mean + b.count * b.mean) / count
    center = (a.count * a.center + b.count * b.center) / count
    merged = Moments(count=count, mean=mean, center=center)
    residuals = [each.residual for each in (a, b) if each.residual is not None]
    if residuals or is_few(count, a.feature_dim):
        rows = np.concatenate([a.scatter_rows, b.scatter_rows, between])
        residual = np.sum(residuals, axis=0) if residuals else None
        return replace(merged, scatter_factor=_principal(rows, center), residual=residual)
    scatter = a.packed() + b.packed() + pack(between.T * between)
    return _without_rounding(replace(merged, scatter=scatter))


def merge_exactly(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of samples together (Chan's update)."""
    weight = a.count * b.count / (a.count + b.count)
    return _joined(a, b, weight**0.5 * (a.center - b.center)[None])


def merge_halves(a: Moments, b: Moments) -> Moments:
    """The authors' CORe50 rule: means by count, covariances half and half.

    They average shrunk covariances, which is the same, since shrinkage is linear.
    """
    half = (a.count + b.count - 1) / 2
    return _joined(
        a.scaled(half / a.degrees_of_freedom),
        b.scaled(half / b.degrees_of_freedom),
        np.zeros((1, a.feature_dim)),
    )


def subtract(whole: Moments, part: Moments) -> Moments:
    """The moments of the samples in `whole` that are not in `part`: `merge_exactly`, undone."""
    count = whole.count - part.count
    mean = (whole.count * whole.mean - part.count * part.mean) / count
    center = (whole.count * whole.center - part.count * part.center) / count
    between = (count * part.count / whole.count) ** 0.5 * (center - part.center)
    rest = Moments(count=count, mean=mean, center=center)
    if whole.scatter is None:  # the rest lies in the span of its rows, which are orthogonal
        lengths = np.linalg.norm(whole.scatter_rows, axis=1)
        basis, own = whole.scatter_rows / lengths.clip(min=1e-300)[:, None], np.diag(lengths**2)
    else:
        basis, own = np.eye(whole.feature_dim), unpack_symmetric(whole.scatter)
    gone = basis @ (unpack_symmetric(part.packed()) + np.outer(between, between)) @ basis.T
    values, vectors = np.linalg.eigh(own - gone)
    # Features that are computed again differ by their rounding, which leaves a little of the part.
    kept = (values > LEFT_OVER * own.trace()) & (np.arange(len(values)) > len(values) - count)
    rows = (vectors[:, kept] * values[kept] ** 0.5).T @ basis
    if whole.residual is not None and count > 1:
        scatters = (each.variances() * each.degrees_of_freedom for each in (whole, part))
        cut = next(scatters) - next(scatters) - between**2 - (rows**2).sum(axis=0)
        rest = replace(rest, residual=cut.clip(min=0))
    if whole.scatter is not None and len(rows) and not is_few(count, whole.feature_dim):
        return replace(rest, scatter=pack(rows.T @ rows))
    return replace(rest, scatter_factor=rows if len(rows) else None)


MERGES = {"exact": merge_exactly, "halves": merge_halves}
