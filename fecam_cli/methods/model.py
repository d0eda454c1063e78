"""A fitted classifier: a prototype and an inverse covariance for each class."""

from collections.abc import Iterable
from dataclasses import dataclass

from fecam_cli.methods.backend import Floats
from fecam_cli.methods.formula import Formula


@dataclass(frozen=True, kw_only=True)
class ClassModel:
    """The distance to a class is δᵀPδ, with δ a point less the prototype.

    P is either FᵀF, or the sum of those other parts that are present:
    diag(diagonal) + shared·SᵀS + directionsᵀ·diag(weights)·directions.
    """

    prototype: Floats  # (D,)
    factor: Floats | None = None  # F: lower triangular, packed, float32
    diagonal: Floats | None = None  # (D,)
    shared: float | None = None  # the weight of the classifier's one shared matrix
    directions: Floats | None = None  # (rank, D)
    weights: Floats | None = None  # (rank,)


@dataclass(frozen=True)
class Classifier:
    formula: Formula
    models: Iterable[ClassModel]  # may be a stream that can be read only once
    shared: Floats | None = None  # S: (D, D)
