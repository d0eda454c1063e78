"""`ncm`: the nearest class mean, by Euclidean distance."""

from dataclasses import replace

import numpy as np

from fecam_cli.classifier.forms import LowRank
from fecam_cli.classifier.formula import Formula
from fecam_cli.classifier.method import Group, Method
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import prototype


def euclidean(moments: Moments, formula: Formula) -> LowRank:
    """Return the class model whose covariance is the identity."""
    return LowRank(prototype=prototype(moments.mean, formula), diagonal=np.ones_like(moments.mean))


class NearestMean(Method):
    ignores = ("gamma1", "gamma2", "normalize", "rank")
    needs_scatter = False

    @staticmethod
    def defaults(recipe: Formula) -> Formula:
        return replace(recipe, power=None)

    def fit(self, group: Group) -> list[LowRank]:
        return [euclidean(moments, self.formula) for _, moments in group]


METHOD = NearestMean
