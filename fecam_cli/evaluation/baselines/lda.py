"""`lda`: linear discriminant analysis, with one within-class covariance, as in streaming LDA."""

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.evaluation.baselines import Labels, WithMeans

LDA_SHRINKAGE = 1e-4


class Lda(WithMeans):
    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(feature_dim, classes, seed)
        self.products = np.zeros((feature_dim, feature_dim))  # XᵀX of all samples so far

    def transform(self, x: Floats) -> Floats:
        return x

    def learn(self, x: Floats, y: Labels) -> None:
        """Add the samples to the means and the products, and solve for the head again."""
        self.update_means(x, y)
        x = x.astype(np.float64)
        self.products += x.T @ x
        within = (self.products - self.means.T * self.counts @ self.means) / self.counts.sum()
        shrunk = (1 - LDA_SHRINKAGE) * within + LDA_SHRINKAGE * np.eye(len(within))
        self.weights = np.linalg.solve(shrunk, self.means.T)
        self.biases = -0.5 * np.vecdot(self.means, self.weights.T)


BASELINE = Lda
