"""`fecam-pooled`: every class borrows the covariance of all, and its prototype is evened out.

docs/method.md gives the reasons for each step. The constants were chosen on validation rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Backend, Floats, stacked
from fecam_cli.classifier.covariance import whitening
from fecam_cli.classifier.forms import ClassModel, FullFactor, LowRank
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.methods import Group, Method, Trust
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.triangles import pack, unpack_symmetric

RIDGE, RIDGE_SAMPLES = 0.1, 2.0  # γ = RIDGE + RIDGE_SAMPLES·D/(N − 1)
OWN_WEIGHT, OWN_SAMPLES = 0.2, 50.0  # a class adds OWN_WEIGHT·S/(n + OWN_SAMPLES)
EVENNESS = 0.75  # at 1, all prototypes would be equally far from the centre
VOLUME = 1.25  # a distance is multiplied by (det C / det A)^(VOLUME/D)
ALLOWANCE = 1.25  # and divided by 1 + ALLOWANCE·separation/∛n
NO_VARIANCE = 1e-10  # points have unit length, so less than this is rounding
ROWS_PER_PRODUCT = 256


@dataclass(frozen=True)
class Prior:
    """What all classes share."""

    centre: Floats  # g
    covariance: Floats  # A
    whitening: Floats  # of A
    spread: float  # the mean squared distance of the class means from g, under A
    separation: float  # the share of the variance under A that lies between classes


def _on_sphere(moments: Moments) -> tuple[Floats, float, Floats]:
    """The mean of z = t/‖t‖, then 1/e, and the unit vector along t̄ that Π projects out.

    To first order, z has the mean t̄/√e and the scatter ΠSΠ/e, where e = E‖t‖².
    """
    length = float(moments.center @ moments.center)
    energy = length + moments.variances().sum() * moments.degrees_of_freedom / moments.count
    if not energy:
        return moments.center, 0.0, moments.center
    axis = moments.center / length**0.5 if length > NO_VARIANCE * energy else 0 * moments.center
    return moments.center / energy**0.5, 1 / energy, axis


def _scatter_rows(moments: Moments, weight: float) -> Floats:
    """Rows whose scatter is `weight` times that of z, for a class with few samples."""
    _, scale, axis = _on_sphere(moments)
    return (weight * scale) ** 0.5 * (
        moments.scatter_rows - np.outer(moments.scatter_rows @ axis, axis)
    )


def _projection(moments: Moments, weight: float) -> tuple[Floats, Floats, Floats]:
    """S, a and b, such that S − abᵀ − baᵀ is `weight` times the scatter of z, less `_scatter_rows`.

    S is a matrix for a class with many samples, and a diagonal for any other.
    """
    _, scale, axis = _on_sphere(moments)
    if moments.scatter is not None:
        scatter = unpack_symmetric(moments.scatter * (weight * scale))
        along = scatter @ axis
    else:
        scatter = 0 * axis if moments.residual is None else weight * scale * moments.residual
        along = scatter * axis
    return scatter, axis, along - (axis @ along) / 2 * axis


def _covariance(moments: Moments, prior: Prior) -> Floats:
    """C, for a class with many samples."""
    own, a, b = _projection(moments, _own_weight(moments))
    own -= np.stack([a, b]).T @ np.stack([b, a])
    own += prior.covariance
    return own


def _pooled_scatter(classifier: IncrementalClassifier) -> tuple[Floats, Floats, int]:
    """The sum of the classes' scatters of z, each class's mean of z, and the number of samples."""

    def project(moments: Moments) -> tuple[Moments, Floats, tuple[Floats, Floats, Floats]]:
        return moments, _scatter_rows(moments, 1), _projection(moments, 1)

    feature_dim, samples, vectors = classifier.feature_dim, 0, []
    pooled, diagonal = np.zeros((feature_dim, feature_dim)), np.zeros(feature_dim)
    # In sorted order, so that any order of learning gives the same bits.
    classes = (classifier.summary(name).moments() for name in sorted(classifier.names))
    waiting = np.zeros((0, feature_dim))  # the rows of many classes make one product
    for moments, rows, (scatter, a, b) in NUMPY.map(project, classes, feature_dim):
        samples += moments.count
        vectors.append((_on_sphere(moments)[0], a, b))
        (diagonal if scatter.ndim == 1 else pooled)[...] += scatter
        if len(waiting := np.concatenate([waiting, rows])) >= ROWS_PER_PRODUCT:
            pooled += waiting.T @ waiting
            waiting = waiting[:0]
    means, a, b = np.stack(vectors, axis=1)
    pooled += np.concatenate([waiting, -a, -b]).T @ np.concatenate([waiting, b, a])
    pooled[np.diag_indices(feature_dim)] += diagonal
    return pooled, means, samples


def learn_prior(classifier: IncrementalClassifier) -> Prior:
    pooled, means, samples = _pooled_scatter(classifier)
    feature_dim, degrees_of_freedom = classifier.feature_dim, max(samples - 1, 1)
    between = means - means.mean(axis=0)
    pooled = (pooled + between.T @ between) / degrees_of_freedom

    variance = float(pooled.trace())
    varies = variance > NO_VARIANCE
    ridge = (RIDGE / feature_dim + RIDGE_SAMPLES / degrees_of_freedom) * variance if varies else 1.0
    covariance = pooled + ridge * np.eye(feature_dim)
    factor = whitening(covariance)
    assert factor is not None, "the ridge makes it positive definite"
    centre = means.sum(axis=0) / (len(means) + 1)  # the origin counts as one more class
    spread = float((((means - centre) @ factor.T) ** 2).sum() / len(means))
    noise = feature_dim - ridge * float((factor**2).sum())  # the trace of A⁻¹·pooled
    return Prior(centre, covariance, factor, spread, spread / (spread + noise) if varies else 0.0)


def _own_weight(moments: Moments) -> float:
    return OWN_WEIGHT / (moments.count + OWN_SAMPLES)


def _place(
    prior: Prior, count: int, offset: Floats, squared_radius: float, log_volume: float
) -> tuple[Floats, float]:
    """The prototype and the factor on C⁻¹, given offsetᵀC⁻¹offset and log(det C / det A)."""
    stretch = (prior.spread / squared_radius) ** (EVENNESS / 2) if squared_radius > 0 else 0.0
    allowance = 1 + ALLOWANCE * prior.separation / np.cbrt(count)
    return prior.centre + stretch * offset, float(
        np.exp(VOLUME * log_volume / len(offset)) / allowance
    )


def _few(moments: Moments, prior: Prior) -> ClassModel:
    """The model of a class with few directions: C = A + RᵀR, inverted by Woodbury's identity."""
    offset = _on_sphere(moments)[0] - prior.centre
    whitened = np.vstack([offset, _scatter_rows(moments, _own_weight(moments))]) @ prior.whitening.T
    values, vectors = np.linalg.eigh(whitened[1:] @ whitened[1:].T)
    directions, weights = vectors.T @ whitened[1:] @ prior.whitening, -1 / (1 + values)
    squared_radius = whitened[0] @ whitened[0] + weights @ (directions @ offset) ** 2
    prototype, scale = _place(prior, moments.count, offset, squared_radius, np.log1p(values).sum())
    model = LowRank(prototype=prototype, shared=scale)
    return replace(model, directions=directions, weights=scale * weights) if len(values) else model


def _many(moments: Moments, factor: Floats, prior: Prior) -> ClassModel:
    offset = _on_sphere(moments)[0] - prior.centre
    log_volume = 2 * np.log(prior.whitening.diagonal() / factor.diagonal()).sum()
    prototype, scale = _place(
        prior, moments.count, offset, ((factor @ offset) ** 2).sum(), log_volume
    )
    return FullFactor(prototype=prototype, factor=(pack(factor) * scale**0.5).astype(np.float32))


class Pooled(Method):
    ignores = ("gamma1", "gamma2", "normalize")
    local, on_sphere, keeps_moments = False, True, True
    trust = Trust(sharpness=8.3, sharpness_growth=1 / 3, reach=1.25, usual_spread=0.1)

    def __init__(self, classifier: IncrementalClassifier, backend: Backend) -> None:
        super().__init__(classifier, backend)
        self.prior = learn_prior(classifier)
        self.shared = self.prior.whitening

    def fit(self, group: Group) -> list[ClassModel]:
        factors, prior, backend = {}, self.prior, self.backend
        if many := {name: moments for name, moments in group if moments.scatter is not None}:
            own = stacked([_covariance(moments, prior) for moments in many.values()])
            factors = dict(zip(many, backend.get(whitening(backend.put(own))), strict=True))
        return [
            _many(moments, factors[name], prior) if name in factors else _few(moments, prior)
            for name, moments in group
        ]


METHOD = Pooled
