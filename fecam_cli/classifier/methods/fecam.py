"""`fecam`: each class's own shrunk and normalized covariance."""

from collections.abc import Mapping

import numpy as np

from fecam_cli.classifier import covariance
from fecam_cli.classifier.backend import Backend, Floats, stacked
from fecam_cli.classifier.forms import ClassModel, FullFactor, LowRank
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.methods import Group, Method
from fecam_cli.classifier.methods.ncm import euclidean
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import prototype
from fecam_cli.classifier.triangles import pack, unpack_symmetric
from fecam_cli.errors import FecamError, some

UNEQUAL = 5  # the ratio of class sizes from which small classes start to lose


def indefinite(owner: str, formula: Formula) -> FecamError:
    return FecamError(
        f"{owner} has a covariance that is not positive definite after shrinkage with "
        f"γ = {formula.gamma1:g}, {formula.gamma2:g}: set --gamma2 0, or raise --gamma1"
    )


def pseudo_inverse(matrix: Floats, normalize: str) -> tuple[Floats, Floats]:
    """The normalized matrix's directions that have any variance, and one over each variance."""
    if normalize == "correlation":
        matrix = covariance.correlation(matrix)
    values, vectors = np.linalg.eigh(matrix)
    kept = values > values[-1] * len(values) * np.finfo(np.float64).eps
    scale = np.exp(np.log(values[kept]).mean()) if normalize == "determinant" else 1
    return vectors.T[kept], scale / values[kept]


def _without_variance(name: str, moments: Moments, formula: Formula) -> ClassModel:
    """The model for V1 = 0, where the normalized covariance is the identity."""
    if formula.normalize == "none":
        raise FecamError(
            f"class '{name}' has no variance (one sample, or identical ones), so its distance "
            "has no scale: set --normalize correlation, or use --method fecam-pooled"
        )
    return euclidean(moments, formula)


def _low_rank(name: str, moments: Moments, formula: Formula) -> ClassModel | None:
    """The model in O(D·rank²), from Σs = ridge·I + UᵀSU; none unless ridge > 0."""
    rows, feature_dim = moments.scatter_rows / moments.degrees_of_freedom**0.5, moments.feature_dim
    variances = (rows**2).sum(axis=0)
    v1, v2 = covariance.shrinkage_terms(variances.sum(), (rows.sum(axis=1) ** 2).sum(), feature_dim)
    ridge = formula.gamma1 * v1 - formula.gamma2 * v2
    if ridge <= 1e-6 * v1:
        return None
    signs = np.ones(len(rows))
    if formula.gamma2:
        rows, signs = np.vstack([rows, np.ones(feature_dim)]), np.append(signs, formula.gamma2 * v2)
    basis, triangle = np.linalg.qr(rows.T)
    values, vectors = np.linalg.eigh((triangle * signs) @ triangle.T)
    if ridge + values[0] <= covariance.SMALLEST_PIVOT * v1:
        raise indefinite(f"class '{name}'", formula)

    scales = np.ones(feature_dim)  # the normalized covariance is Σs(i, j) / √(scales(i)·scales(j))
    if formula.normalize == "correlation":
        scales = variances + formula.gamma1 * v1
    elif formula.normalize == "determinant":
        scales *= ridge * np.exp(np.log1p(values / ridge).sum() / feature_dim)
    return LowRank(
        prototype=prototype(moments.mean, formula),
        diagonal=scales / ridge,
        directions=(basis @ vectors).T * np.sqrt(scales),
        weights=1 / (ridge + values) - 1 / ridge,
    )


def _dense(group: Group, formula: Formula, backend: Backend) -> list[ClassModel]:
    stack = backend.put(
        stacked([moments.packed() / moments.degrees_of_freedom for _, moments in group])
    )
    shrunk = covariance.shrink(unpack_symmetric(stack), formula.gamma1, formula.gamma2)
    factors = covariance.normalized_whitening(shrunk, formula.normalize)
    if factors is not None:
        return [
            FullFactor(prototype=prototype(moments.mean, formula), factor=factor.astype(np.float32))
            for (_, moments), factor in zip(group, backend.get(pack(factors)), strict=True)
        ]
    if len(group) > 1:  # find the class at fault
        return [_dense([named], formula, backend)[0] for named in group]
    name, moments = group[0]
    if formula.gamma2:
        raise indefinite(f"class '{name}'", formula)
    directions, weights = pseudo_inverse(backend.get(shrunk[0]), formula.normalize)
    centre = prototype(moments.mean, formula)
    return [LowRank(prototype=centre, directions=directions, weights=weights)]


def single_sample_warnings(
    formula: Formula, counts: Mapping[str, int], feature_dim: int
) -> list[str]:
    lone = [name for name, count in counts.items() if count == 1]
    return [
        f"{some(lone)}: one sample gives no covariance, so the distance is Euclidean. "
        "--method fecam-pooled suits such classes better"
    ] * bool(lone)


class Fecam(Method):
    @staticmethod
    def warnings(formula: Formula, counts: Mapping[str, int], feature_dim: int) -> list[str]:
        largest = max(counts.values())
        starved = [
            name
            for name, count in counts.items()
            if UNEQUAL * count <= largest and 4 * count * formula.gamma1 < feature_dim
        ]
        return single_sample_warnings(formula, counts, feature_dim) + [
            f"class sizes run from {min(counts.values())} to {largest}, and with --gamma1 "
            f"{formula.gamma1:g} the large classes will take the test samples of the small ones "
            f"({some(starved, 3)}). Use --method fecam-pooled, or --gamma1 100"
        ] * bool(starved)

    def fit(self, group: Group) -> list[ClassModel]:
        models: dict[str, ClassModel] = {}
        for name, moments in group:
            if moments.scatter is None and moments.scatter_factor is None:
                models[name] = _without_variance(name, moments, self.formula)
            elif moments.scatter is None and (model := _low_rank(name, moments, self.formula)):
                models[name] = model
        if rest := {name: moments for name, moments in group if name not in models}:
            dense = _dense(list(rest.items()), self.formula, self.backend)
            models.update(zip(rest, dense, strict=True))
        return [models[name] for name, _ in group]


METHOD = Fecam
