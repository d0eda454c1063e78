"""FeCAM proper: each class's own shrunk and normalized covariance, and its diagonal."""

from collections.abc import Sequence

import numpy as np

from fecam_cli.errors import FecamError
from fecam_cli.methods import covariance
from fecam_cli.methods.backend import Backend, Floats, stacked
from fecam_cli.methods.formula import Formula
from fecam_cli.methods.model import ClassModel
from fecam_cli.methods.moments import Moments
from fecam_cli.methods.transforms import prototype
from fecam_cli.methods.triangles import pack, unpack_symmetric

Named = tuple[str, Moments]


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
    """With V1 = 0 there is no shape to keep, and the normalized covariance is the identity."""
    if formula.normalize == "none":
        raise FecamError(
            f"class '{name}' has no variance (one sample, or identical ones), so its distance "
            "has no scale: set --normalize correlation, or use --method fecam-pooled"
        )
    return nearest_mean(moments, formula)


def _low_rank(name: str, moments: Moments, formula: Formula) -> ClassModel | None:
    """The same inverse in O(D·rank²), where Σs = ridge·I + UᵀSU and ridge > 0."""
    rows, width = moments.factors / moments.freedom**0.5, moments.width
    variances = (rows**2).sum(axis=0)
    v1, v2 = covariance.shrinkage_terms(variances.sum(), (rows.sum(axis=1) ** 2).sum(), width)
    ridge = formula.gamma1 * v1 - formula.gamma2 * v2
    if ridge <= 1e-6 * v1:
        return None
    signs = np.ones(len(rows))
    if formula.gamma2:
        rows, signs = np.vstack([rows, np.ones(width)]), np.append(signs, formula.gamma2 * v2)
    basis, triangle = np.linalg.qr(rows.T)
    values, vectors = np.linalg.eigh((triangle * signs) @ triangle.T)
    if ridge + values[0] <= covariance.SMALLEST_PIVOT * v1:
        raise indefinite(f"class '{name}'", formula)

    scales = np.ones(width)  # the normalized covariance is Σs(i, j) / √(scales(i)·scales(j))
    if formula.normalize == "correlation":
        scales = variances + formula.gamma1 * v1
    elif formula.normalize == "determinant":
        scales *= ridge * np.exp(np.log1p(values / ridge).sum() / width)
    return ClassModel(
        prototype=prototype(moments.mean, formula),
        diagonal=scales / ridge,
        directions=(basis @ vectors).T * np.sqrt(scales),
        weights=1 / (ridge + values) - 1 / ridge,
    )


def _dense(group: Sequence[Named], formula: Formula, backend: Backend) -> list[ClassModel]:
    stack = backend.put(stacked([moments.packed() / moments.freedom for _, moments in group]))
    shrunk = covariance.shrink(unpack_symmetric(stack), formula.gamma1, formula.gamma2)
    factors = covariance.normalized_whitening(shrunk, formula.normalize)
    if factors is not None:
        return [
            ClassModel(prototype=prototype(moments.mean, formula), factor=factor.astype(np.float32))
            for (_, moments), factor in zip(group, backend.get(pack(factors)), strict=True)
        ]
    if len(group) > 1:  # find the class at fault
        return [_dense([named], formula, backend)[0] for named in group]
    name, moments = group[0]
    if formula.gamma2:
        raise indefinite(f"class '{name}'", formula)
    directions, weights = pseudo_inverse(backend.get(shrunk[0]), formula.normalize)
    centre = prototype(moments.mean, formula)
    return [ClassModel(prototype=centre, directions=directions, weights=weights)]


def fecam(group: Sequence[Named], formula: Formula, backend: Backend) -> list[ClassModel]:
    models: dict[str, ClassModel] = {}
    for name, moments in group:
        if moments.scatter is None and moments.root is None:
            models[name] = _without_variance(name, moments, formula)
        elif moments.scatter is None and (model := _low_rank(name, moments, formula)):
            models[name] = model
    if rest := {name: moments for name, moments in group if name not in models}:
        models.update(zip(rest, _dense(list(rest.items()), formula, backend), strict=True))
    return [models[name] for name, _ in group]


def diagonal(moments: Moments, formula: Formula) -> ClassModel:
    """The diagonal of Σs over its Euclidean norm. Dimensions with no variance are ignored."""
    variances = moments.variances()
    variances = variances + formula.gamma1 * variances.mean()
    if not variances.any():
        variances = np.ones(moments.width)
    inverse = np.linalg.norm(variances) / np.where(variances > 0, variances, np.inf)
    return ClassModel(prototype=prototype(moments.mean, formula), diagonal=inverse)


def nearest_mean(moments: Moments, formula: Formula) -> ClassModel:
    return ClassModel(prototype=prototype(moments.mean, formula), diagonal=np.ones(moments.width))
