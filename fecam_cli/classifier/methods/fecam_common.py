"""`fecam-common`: one covariance for all classes."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fecam_cli.classifier import covariance
from fecam_cli.classifier.backend import Backend, Floats
from fecam_cli.classifier.forms import LowRank
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import Group, Method
from fecam_cli.classifier.methods.fecam import indefinite_error, pseudo_inverse
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import prototype
from fecam_cli.classifier.triangles import unpack_symmetric

# A covariance counts as singular if one direction varies this many times as much as another. The
# inverse would then rest on features that hardly ever fire in the base task.
LARGEST_CONDITION = 1e5


def is_nearly_singular(matrix: Floats) -> bool:
    variances = np.linalg.eigvalsh(matrix)
    return bool(variances[0] * LARGEST_CONDITION <= variances[-1])


def total_covariance(classes: Iterable[Moments], feature_dim: int) -> Floats:
    """Return the covariance of all these classes' samples together, not that within classes."""
    packed = np.zeros(feature_dim * (feature_dim + 1) // 2)
    counts, centers = [], []
    for moments in classes:
        packed += moments.packed()
        counts.append(moments.count)
        centers.append(moments.center)
    between = np.sqrt(counts)[:, None] * (centers - np.average(centers, axis=0, weights=counts))
    return (unpack_symmetric(packed) + between.T @ between) / max(sum(counts) - 1, 1)


def common_whitening(classifier: IncrementalClassifier) -> Floats:
    """Return the matrix S for which SᵀS is the inverse of the common covariance.

    After task t that is Σ(1:t) = r·Σ(1:t−1) + (1 − r)·Σ(t), where r is the share of old classes.
    """
    formula, feature_dim = classifier.formula, classifier.feature_dim
    common, seen = np.zeros((feature_dim, feature_dim)), 0
    for task, names in enumerate(each.classes for each in classifier.tasks):
        classes = (classifier.summaries[task, name].moments() for name in names)
        term = total_covariance(classes, feature_dim)
        authors_skip_shrinkage = task == 0 and formula.recipe == "resnet"
        if not authors_skip_shrinkage or is_nearly_singular(term):
            term = covariance.shrink(term, formula.gamma1, formula.gamma2)
        old_share = seen / (seen + len(names))
        common = old_share * common + (1 - old_share) * term
        seen += len(names)

    if not common.any():
        return np.eye(feature_dim)
    factor = covariance.normalized_whitening(common, formula.normalize)
    if factor is not None:
        return factor
    if formula.gamma2:
        raise indefinite_error("the set of all classes", formula)
    directions, weights = pseudo_inverse(common, formula.normalize)
    return np.sqrt(weights)[:, None] * directions


class Common(Method):
    independent_classes = False
    sharpness, sharpness_growth = 30.0, 0.3

    def __init__(self, classifier: IncrementalClassifier, backend: Backend) -> None:
        super().__init__(classifier, backend)
        self.shared = common_whitening(classifier)

    @staticmethod
    def defaults(recipe: Formula) -> Formula:
        """Return the recipe as the authors apply it to a common covariance: not normalized."""
        if recipe.recipe == "resnet":  # the authors shrink it once, not twice
            recipe = replace(recipe, gamma1=1.0, gamma2=1.0)
        return replace(recipe, normalize="none")

    def fit(self, group: Group) -> list[LowRank]:
        return [LowRank(prototype=prototype(m.mean, self.formula), shared=1.0) for _, m in group]


METHOD = Common
