"""What is kept of a class's samples: their count, mean and scatter. Moments merge exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import NUMPY, Backend, Floats, stacked
from fecam_cli.methods.formula import Space
from fecam_cli.methods.transforms import check_tukey, tukey, unit
from fecam_cli.methods.triangles import pack, unpack_symmetric

ROUNDING = 1e-24  # a variance this far below the squared mean is float64's rounding
LARGEST = 1e15  # beyond this, a squared distance would overflow float32


@dataclass(frozen=True, kw_only=True)
class Moments:
    """The scatter Σ(t − center)(t − center)ᵀ of t = T(x) is held in one of two forms."""

    count: int
    mean: Floats  # (D,) of x
    center: Floats  # (D,) of t
    scatter: Floats | None = None  # packed
    root: Floats | None = None  # (rank, D) for few samples: the scatter is rootᵀ·root

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def freedom(self) -> int:
        """The divisor of the covariance."""
        return max(self.count - 1, 1)

    @property
    def factors(self) -> Floats:
        """`root`, with no rows where the samples do not vary."""
        return np.zeros((0, self.width)) if self.root is None else self.root

    def packed(self) -> Floats:
        return pack(self.factors.T @ self.factors) if self.scatter is None else self.scatter

    def covariance(self) -> Floats:
        return unpack_symmetric(self.packed()) / self.freedom

    def variances(self) -> Floats:
        if self.scatter is None:
            return (self.factors**2).sum(axis=0) / self.freedom
        return self.scatter[np.arange(1, self.width + 1).cumsum() - 1] / self.freedom

    def scaled(self, factor: float) -> "Moments":
        """The same, with `factor` times the scatter."""
        if self.scatter is not None:
            return replace(self, scatter=self.scatter * factor)
        return replace(self, root=None if self.root is None else self.root * factor**0.5)


def is_few(count: int, width: int) -> bool:
    """Below this count, a class costs less in low-rank form than as a matrix."""
    return 4 * count <= width


def _principal(rows: Floats, center: Floats) -> Floats | None:
    """Orthogonal rows with the same scatter, which keep nothing of the samples but that."""
    values, vectors = np.linalg.eigh(rows @ rows.T)
    floor = max(1e-13 * values[-1], ROUNDING * len(rows) * float(center @ center))
    root = vectors[:, values > floor].T @ rows
    return root if len(root) else None


def _settled(moments: Moments) -> Moments:
    """Identical samples have no scatter, whatever rounding left."""
    varies = moments.variances().sum() > ROUNDING * float(moments.center @ moments.center)
    return moments if varies else replace(moments, scatter=None)


def measure(
    samples: Sequence[tuple[str, Floats]], space: Space, backend: Backend = NUMPY
) -> list[Moments]:
    """The moments of each (class name, features) pair. The scatters are taken in one product."""
    measured: list[Moments] = []
    many: dict[int, Floats] = {}
    for name, features in samples:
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
        if is_few(*x.shape):
            moments = replace(moments, root=_principal(t, moments.center))
        else:
            many[len(measured)] = t
        measured.append(moments)

    if many:
        stack = backend.put(_padded(list(many.values())))
        for index, scatter in zip(many, backend.get(pack(stack.mT @ stack)), strict=True):
            measured[index] = _settled(replace(measured[index], scatter=scatter))
    return measured


def _padded(blocks: list[Floats]) -> Floats:
    """Stack blocks of centred rows. Rows of zeros add nothing to a scatter."""
    longest = max(map(len, blocks))
    return stacked(
        [b if len(b) == longest else np.pad(b, ((0, longest - len(b)), (0, 0))) for b in blocks]
    )


def _joined(a: Moments, b: Moments, between: Floats) -> Moments:
    """Both sets of samples, with the scatter of both plus that of the rows `between`."""
    count = a.count + b.count
    mean = (a.count * a.mean + b.count * b.mean) / count
    center = (a.count * a.center + b.count * b.center) / count
    if is_few(count, a.width):
        root = _principal(np.concatenate([a.factors, b.factors, between]), center)
        return Moments(count=count, mean=mean, center=center, root=root)
    scatter = a.packed() + b.packed() + pack(between.T * between)
    return _settled(Moments(count=count, mean=mean, center=center, scatter=scatter))


def merge_exactly(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of samples together (Chan's update)."""
    weight = a.count * b.count / (a.count + b.count)
    return _joined(a, b, weight**0.5 * (a.center - b.center)[None])


def merge_halves(a: Moments, b: Moments) -> Moments:
    """The authors' CORe50 rule: means by count, covariances half and half.

    They average shrunk covariances, which is the same, since shrinkage is linear.
    """
    half = (a.count + b.count - 1) / 2
    return _joined(a.scaled(half / a.freedom), b.scaled(half / b.freedom), np.zeros((1, a.width)))


MERGES = {"exact": merge_exactly, "halves": merge_halves}


@dataclass(frozen=True)
class History:
    """Each task's classes, and their moments on demand: those of many classes outgrow memory."""

    tasks: Sequence[Sequence[str]]
    load: Callable[[int, str], Moments]  # by task and class name
    width: int

    @cached_property
    def appearances(self) -> dict[str, list[int]]:
        """The tasks that bring each class, with the classes in the order learned."""
        found: dict[str, list[int]] = {}
        for task, names in enumerate(self.tasks):
            for name in names:
                found.setdefault(name, []).append(task)
        return found

    @property
    def names(self) -> list[str]:
        return list(self.appearances)

    def merged(self, name: str, rule: str) -> Moments:
        return reduce(MERGES[rule], (self.load(task, name) for task in self.appearances[name]))

    def until(self, task: int) -> "History":
        return replace(self, tasks=self.tasks[: task + 1])
