"""`fetril`: an old class borrows the nearest new one's features, moved onto its own mean."""

import numpy as np
from sklearn.svm import LinearSVC

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.transforms import unit
from fecam_cli.evaluation.baselines import Labels, WithMeans


def one_against_rest(x: Floats, y: Labels, seed: int) -> tuple[Floats, Floats]:
    """Fit linear SVMs, and return a column of weights and a bias for each class in `y`."""
    svm = LinearSVC(C=1, dual=True, tol=0.1, random_state=seed)  # LIBLINEAR's own tolerance
    svm.fit(unit(x), y)
    signs = [-1, 1] if len(svm.classes_) == 2 else 1  # two classes share one machine
    return svm.coef_.T * signs, svm.intercept_ * signs


class Fetril(WithMeans):
    def learn(self, x: Floats, y: Labels) -> None:
        """Fit the head anew, on this task's features and on pseudo-features of old classes."""
        self.update_means(x, y)
        new, seen = np.unique(y), np.flatnonzero(self.counts)
        features, labels = [x], [y]
        for old in np.setdiff1d(seen, new):
            nearest = new[np.linalg.norm(self.means[new] - self.means[old], axis=1).argmin()]
            shift = (self.means[old] - self.means[nearest]).astype(x.dtype)
            features.append(x[y == nearest] + shift)
            labels.append(np.full(len(features[-1]), old))
        if len(seen) > 1:
            head = one_against_rest(np.concatenate(features), np.concatenate(labels), self.seed)
            self.weights[:, seen], self.biases[seen] = head


BASELINE = Fetril
