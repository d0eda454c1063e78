"""`fecam-pooled`: every class borrows the covariance of all, and its prototype is evened out.

A transformed feature t is classified as z = t/‖t‖, on the unit sphere. A is the covariance that all
classes share, and a class's own covariance C is A plus a little of its scatter. docs/method.md
gives the reasons for each step. The constants were chosen on validation rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.backend import NUMPY, Backend, Floats, stacked
from fecam_cli.classifier.covariance import whitening
from fecam_cli.classifier.forms import ClassModel, FullFactor, LowRank
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import Group, Method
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

    whitening: Floats  # of A
    centre: Floats  # g
    spread: float  # the mean squared distance of the class means from g, under A
    separation: float  # the share of the variance under A that lies between classes

    @cached_property
    def covariance(self) -> Floats:
        """A itself, which only a class with many samples needs."""
        root = np.linalg.inv(self.whitening)
        return root @ root.T


class _OnSphere(NamedTuple):
    mean: Floats  # of z
    scale: float  # 1/e, by which the scatter shrinks
    axis: Floats  # the unit vector along t̄, which Π projects out


def _on_sphere(moments: Moments) -> _OnSphere:
    """Return a class's mean on the unit sphere, and what moves its scatter there.

    To first order, z has the mean t̄/√e and the scatter ΠSΠ/e, where e = E‖t‖².
    """
    center = moments.center
    squared_length = float(center @ center)
    energy = squared_length + moments.variances().sum() * moments.degrees_of_freedom / moments.count
    if not energy:
        return _OnSphere(center, 0.0, center)
    has_direction = squared_length > NO_VARIANCE * energy
    axis = center / squared_length**0.5 if has_direction else np.zeros_like(center)
    return _OnSphere(center / energy**0.5, 1 / energy, axis)


def _scatter_rows(moments: Moments, weight: float) -> Floats:
    """Return the class's `scatter_rows` on the sphere, scaled to `weight` times their scatter."""
    _, scale, axis = _on_sphere(moments)
    rows = moments.scatter_rows
    return (weight * scale) ** 0.5 * (rows - np.outer(rows @ axis, axis))


def _projected_scatter(moments: Moments, weight: float) -> tuple[Floats, Floats, Floats]:
    """Return `weight` times the part of the scatter of z that `_scatter_rows` does not hold.

    It comes as S, a and b, and equals S − abᵀ − baᵀ. S is a matrix for a class with many samples,
    and a diagonal for any other.
    """
    _, scale, axis = _on_sphere(moments)
    if moments.scatter is not None:
        scatter = unpack_symmetric(moments.scatter * (weight * scale))
        along = scatter @ axis
    else:
        scatter = 0 * axis if moments.residual is None else weight * scale * moments.residual
        along = scatter * axis
    return scatter, axis, along - (axis @ along) / 2 * axis


def _class_covariance(moments: Moments, prior: Prior) -> Floats:
    """Return the covariance C of a class with many samples."""
    own, a, b = _projected_scatter(moments, _own_weight(moments))
    own -= np.stack([a, b]).T @ np.stack([b, a])
    own += prior.covariance
    return own


def pooled_scatter(classifier: IncrementalClassifier) -> tuple[Floats, Floats, int]:
    """Return the sum of the classes' scatters of z, their means of z, and their total count."""

    def project(moments: Moments) -> tuple[Moments, Floats, tuple[Floats, Floats, Floats]]:
        return moments, _scatter_rows(moments, 1), _projected_scatter(moments, 1)

    feature_dim = classifier.feature_dim
    pooled = np.zeros((feature_dim, feature_dim))
    diagonal = np.zeros(feature_dim)
    waiting = np.zeros((0, feature_dim))  # the rows of many classes make one product
    vectors = []  # each class's mean, a and b
    samples = 0
    # In sorted order, so that any order of learning gives the same bits.
    classes = (classifier.summary(name).moments() for name in sorted(classifier.names))
    for moments, rows, (scatter, a, b) in NUMPY.map(project, classes, feature_dim):
        samples += moments.count
        vectors.append((_on_sphere(moments).mean, a, b))
        if scatter.ndim == 1:
            diagonal += scatter
        else:
            pooled += scatter
        waiting = np.concatenate([waiting, rows])
        if len(waiting) >= ROWS_PER_PRODUCT:
            pooled += waiting.T @ waiting
            waiting = waiting[:0]
    means, a, b = np.stack(vectors, axis=1)
    # One product adds the last rows, and every class's −abᵀ − baᵀ.
    pooled += np.concatenate([waiting, -a, -b]).T @ np.concatenate([waiting, b, a])
    pooled[np.diag_indices(feature_dim)] += diagonal
    return pooled, means, samples


def learn_prior(classifier: IncrementalClassifier) -> Prior:
    """Return the centre and the covariance that all of a classifier's classes share."""
    pooled, means, samples = pooled_scatter(classifier)
    feature_dim = classifier.feature_dim
    degrees_of_freedom = max(samples - 1, 1)
    between = means - means.mean(axis=0)
    pooled = (pooled + between.T @ between) / degrees_of_freedom

    variance = float(pooled.trace())
    varies = variance > NO_VARIANCE
    ridge = (RIDGE / feature_dim + RIDGE_SAMPLES / degrees_of_freedom) * variance if varies else 1.0
    factor = whitening(pooled + ridge * np.eye(feature_dim))
    assert factor is not None, "the ridge makes it positive definite"
    centre = means.sum(axis=0) / (len(means) + 1)  # the origin counts as one more class
    spread = float((((means - centre) @ factor.T) ** 2).sum() / len(means))
    noise = feature_dim - ridge * float((factor**2).sum())  # the trace of A⁻¹·pooled
    separation = spread / (spread + noise) if varies else 0.0
    return Prior(factor, centre, spread, separation)


def _own_weight(moments: Moments) -> float:
    """Return the weight with which a class's own scatter enters its covariance C."""
    return OWN_WEIGHT / (moments.count + OWN_SAMPLES)


def _prototype_and_scale(
    prior: Prior, count: int, offset: Floats, squared_radius: float, log_volume: float
) -> tuple[Floats, float]:
    """Return a class's evened-out prototype, and the factor on its distances.

    `offset` is its mean less the centre, `squared_radius` is offsetᵀC⁻¹offset, and `log_volume`
    is log(det C / det A).
    """
    stretch = (prior.spread / squared_radius) ** (EVENNESS / 2) if squared_radius > 0 else 0.0
    allowance = 1 + ALLOWANCE * prior.separation / np.cbrt(count)
    scale = np.exp(VOLUME * log_volume / len(offset)) / allowance
    return prior.centre + stretch * offset, float(scale)


def _low_rank_model(moments: Moments, prior: Prior) -> ClassModel:
    """Return the model of a class with few directions: C = A + RᵀR, by Woodbury's identity."""
    offset = _on_sphere(moments).mean - prior.centre
    rows = _scatter_rows(moments, _own_weight(moments))  # R
    whitened = np.vstack([offset, rows]) @ prior.whitening.T
    white_offset, white_rows = whitened[0], whitened[1:]
    values, vectors = np.linalg.eigh(white_rows @ white_rows.T)
    directions = vectors.T @ white_rows @ prior.whitening
    weights = -1 / (1 + values)
    squared_radius = white_offset @ white_offset + weights @ (directions @ offset) ** 2
    log_volume = np.log1p(values).sum()
    prototype, scale = _prototype_and_scale(
        prior, moments.count, offset, squared_radius, log_volume
    )
    if not len(values):
        return LowRank(prototype=prototype, shared=scale)
    stored = directions.astype(np.float32)  # they are a small correction to S
    return LowRank(prototype=prototype, shared=scale, directions=stored, weights=scale * weights)


def _full_model(moments: Moments, factor: Floats, prior: Prior) -> ClassModel:
    """Return the model of a class with many samples, given the whitening `factor` of its C."""
    offset = _on_sphere(moments).mean - prior.centre
    squared_radius = ((factor @ offset) ** 2).sum()
    log_volume = 2 * np.log(prior.whitening.diagonal() / factor.diagonal()).sum()
    prototype, scale = _prototype_and_scale(
        prior, moments.count, offset, squared_radius, log_volume
    )
    return FullFactor(prototype=prototype, factor=(pack(factor) * scale**0.5).astype(np.float32))


class Pooled(Method):
    ignores = ("gamma1", "gamma2", "normalize")
    independent_classes = False
    on_sphere = True
    keeps_moments = True
    sharpness, sharpness_growth = 8.3, 1 / 3

    def __init__(self, classifier: IncrementalClassifier, backend: Backend) -> None:
        super().__init__(classifier, backend)
        if classifier.keeps_prior and classifier.prior:
            self.prior = Prior(np.asarray(classifier.shared()), **classifier.prior)
        else:
            self.prior = learn_prior(classifier)
        self.shared = self.prior.whitening
        self.prior_record = {k: getattr(self.prior, k) for k in ("centre", "spread", "separation")}

    def fit(self, group: Group) -> list[ClassModel]:
        """Return each class's model. Those with a full scatter are factored as one stack."""
        prior, backend = self.prior, self.backend
        factors = {}
        if many := {name: moments for name, moments in group if moments.scatter is not None}:
            own = stacked([_class_covariance(moments, prior) for moments in many.values()])
            factors = dict(zip(many, backend.get(whitening(backend.put(own))), strict=True))
        return [
            _full_model(moments, factors[name], prior)
            if name in factors
            else _low_rank_model(moments, prior)
            for name, moments in group
        ]


METHOD = Pooled
