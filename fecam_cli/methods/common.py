"""FeCAM with one covariance for all classes."""

from collections.abc import Iterable

import numpy as np

from fecam_cli.methods import covariance
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.formula import Formula
from fecam_cli.methods.moments import History, Moments
from fecam_cli.methods.per_class import indefinite, pseudo_inverse
from fecam_cli.methods.triangles import unpack_symmetric


def total_covariance(classes: Iterable[Moments], width: int) -> Floats:
    """The covariance of all these classes' samples together, not within classes."""
    packed, counts, centers = np.zeros(width * (width + 1) // 2), [], []
    for moments in classes:
        packed += moments.packed()
        counts.append(moments.count)
        centers.append(moments.center)
    between = np.sqrt(counts)[:, None] * (centers - np.average(centers, axis=0, weights=counts))
    return (unpack_symmetric(packed) + between.T @ between) / max(sum(counts) - 1, 1)


def common_whitening(history: History, formula: Formula) -> Floats:
    """S with SᵀS the inverse of Σ(1:t) = r·Σ(1:t−1) + (1 − r)·Σ(t), r = old / all classes."""
    common, seen = np.zeros((history.width, history.width)), 0
    for task, names in enumerate(history.tasks):
        term = total_covariance((history.load(task, name) for name in names), history.width)
        left_alone = task == 0 and formula.recipe == "resnet"
        if not left_alone or covariance.whitening(term) is None:
            term = covariance.shrink(term, formula.gamma1, formula.gamma2)
        old = seen / (seen + len(names))
        common, seen = old * common + (1 - old) * term, seen + len(names)

    if not common.any():
        return np.eye(history.width)
    if (factor := covariance.normalized_whitening(common, formula.normalize)) is not None:
        return factor
    if formula.gamma2:
        raise indefinite("the set of all classes", formula)
    directions, weights = pseudo_inverse(common, formula.normalize)
    return np.sqrt(weights)[:, None] * directions
