"""`fecam-diagonal`: the diagonal of each shrunk covariance, over its Euclidean norm."""

import numpy as np

from fecam_cli.classifier.forms import LowRank
from fecam_cli.classifier.method import Group, Method
from fecam_cli.classifier.methods.fecam import single_sample_warnings
from fecam_cli.classifier.moments import Moments
from fecam_cli.classifier.transforms import prototype


class Diagonal(Method):
    ignores = ("gamma2", "normalize", "rank")
    warnings = staticmethod(single_sample_warnings)

    def fit(self, group: Group) -> list[LowRank]:
        return [self._model(moments) for _, moments in group]

    def _model(self, moments: Moments) -> LowRank:
        """Return the model of one class, whose precision is a diagonal."""
        variances = moments.variances()
        variances = variances + self.formula.gamma1 * variances.mean()
        if not variances.any():
            variances = np.ones(moments.feature_dim)
        # A dimension with no variance is ignored.
        inverse = np.linalg.norm(variances) / np.where(variances > 0, variances, np.inf)
        return LowRank(prototype=prototype(moments.mean, self.formula), diagonal=inverse)


METHOD = Diagonal
