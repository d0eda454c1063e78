"""`fecam`: each class's own shrunk and normalized covariance."""

from collections.abc import Mapping

import numpy as np

from fecam_cli.classifier import covariance
from fecam_cli.classifier.backend import Backend, Floats, stacked
from fecam_cli.classifier.forms import ClassModel, FullFactor, LowRank
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.method import Group, Method
from fecam_cli.classifier.methods.ncm import euclidean
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import prototype
from fecam_cli.classifier.triangles import pack, unpack_symmetric
from fecam_cli.errors import CannotFitError, some

UNEQUAL_SIZES = 5  # the ratio of class sizes from which small classes start to lose


def indefinite_error(owner: str, formula: Formula) -> CannotFitError:
    """Return the error for a covariance of `owner` that cannot be inverted after shrinkage."""
    return CannotFitError(
        f"{owner} has a covariance that is not positive definite after shrinkage with γ = "
        f"{formula.gamma1:g}, {formula.gamma2:g}",
        "set --gamma2 0, or raise --gamma1",
    )


def pseudo_inverse(matrix: Floats, normalize: str) -> tuple[Floats, Floats]:
    """Normalize a singular covariance, and return its pseudo-inverse as directions and weights.

    The directions (rank, D) are those that have any variance. A weight is one over that variance.
    """
    if normalize == "correlation":
        matrix = covariance.correlation(matrix)
    values, vectors = np.linalg.eigh(matrix)
    kept = values > values[-1] * len(values) * np.finfo(np.float64).eps
    scale = np.exp(np.log(values[kept]).mean()) if normalize == "determinant" else 1
    return vectors.T[kept], scale / values[kept]


def _model_without_variance(name: str, moments: Moments, formula: Formula) -> ClassModel:
    """Return the model of a class whose samples are all alike: the Euclidean distance."""
    if formula.normalize == "none":
        raise CannotFitError(
            f"class '{name}' has no variance (one sample, or identical ones), so its distance has "
            "no scale",
            "set --normalize correlation, or use --method fecam-pooled",
        )
    return euclidean(moments, formula)


def _low_rank_model(name: str, moments: Moments, formula: Formula) -> ClassModel | None:
    """Return the model of a class with few samples, in O(D·rank²).

    It writes the shrunk covariance as ridge·I + UᵀSU, and returns None unless the ridge is above 0.
    """
    feature_dim = moments.feature_dim
    rows = moments.scatter_rows / moments.degrees_of_freedom**0.5  # U
    variances = (rows**2).sum(axis=0)
    v1, v2 = covariance.shrinkage_terms(variances.sum(), (rows.sum(axis=1) ** 2).sum(), feature_dim)
    ridge = formula.gamma1 * v1 - formula.gamma2 * v2
    if ridge <= 1e-6 * v1:
        return None
    row_weights = np.ones(len(rows))  # the diagonal of S
    if formula.gamma2:  # γ2·V2·11ᵀ is one more row
        rows = np.vstack([rows, np.ones(feature_dim)])
        row_weights = np.append(row_weights, formula.gamma2 * v2)
    basis, triangle = np.linalg.qr(rows.T)
    values, vectors = np.linalg.eigh((triangle * row_weights) @ triangle.T)
    if ridge + values[0] <= covariance.SMALLEST_PIVOT * v1:
        raise indefinite_error(f"class '{name}'", formula)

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


def _dense_models(group: Group, formula: Formula, backend: Backend) -> list[ClassModel]:
    """Return the models of these classes, by factoring their full covariances as one stack."""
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
    if len(group) > 1:  # some covariance is singular: find out which
        return [_dense_models([named], formula, backend)[0] for named in group]
    name, moments = group[0]
    if formula.gamma2:
        raise indefinite_error(f"class '{name}'", formula)
    directions, weights = pseudo_inverse(backend.get(shrunk[0]), formula.normalize)
    centre = prototype(moments.mean, formula)
    return [LowRank(prototype=centre, directions=directions, weights=weights)]


def single_sample_warnings(
    formula: Formula, counts: Mapping[str, int], feature_dim: int
) -> list[str]:
    """Return a warning that names the classes with only one sample, if there are any."""
    single = [name for name, count in counts.items() if count == 1]
    if not single:
        return []
    return [
        f"{some(single)}: one sample cannot show how a class varies, so it will be recognized "
        "poorly. --method fecam-pooled suits such classes better"
    ]


class Fecam(Method):
    @staticmethod
    def warnings(formula: Formula, counts: Mapping[str, int], feature_dim: int) -> list[str]:
        """Return warnings of classes with one sample, and of very unequal class sizes."""
        warnings = single_sample_warnings(formula, counts, feature_dim)
        largest = max(counts.values())
        too_small = [
            name
            for name, count in counts.items()
            if UNEQUAL_SIZES * count <= largest and 4 * count * formula.gamma1 < feature_dim
        ]
        if too_small:
            warnings.append(
                f"class sizes run from {min(counts.values())} to {largest}, and with --gamma1 "
                f"{formula.gamma1:g} samples of the small classes ({some(too_small, 3)}) will be "
                "taken for the large ones. Use --method fecam-pooled, or --gamma1 100"
            )
        return warnings

    def fit(self, group: Group) -> list[ClassModel]:
        """Return each class's model: in low-rank form where it can be, else as a full factor."""
        models: dict[str, ClassModel] = {}
        for name, moments in group:
            if moments.scatter is not None:
                continue
            if moments.scatter_factor is None:
                models[name] = _model_without_variance(name, moments, self.formula)
            elif model := _low_rank_model(name, moments, self.formula):
                models[name] = model
        if rest := {name: moments for name, moments in group if name not in models}:
            dense = _dense_models(list(rest.items()), self.formula, self.backend)
            models.update(zip(rest, dense, strict=True))
        return [models[name] for name, _ in group]


METHOD = Fecam
