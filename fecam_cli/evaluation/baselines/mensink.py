"""`mensink`: nearest class means under a metric that is learned on the base task alone.

The distance is ‖W(x − μ)‖², and W minimizes the cross-entropy of a softmax of its negative
(Mensink et al., 2013).
"""

import numpy as np
from scipy.special import log_softmax

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.transforms import unit
from fecam_cli.evaluation.baselines import Labels, WithMeans

MOST_ROWS = 512  # of W
BATCH, MOST_EPOCHS, PATIENCE = 256, 30, 3
STEP = 0.01  # of Adam, as a share of the size of W's entries at the start
HELD_OUT = 10  # one row in so many says when to stop


def _log_probabilities(x: Floats, means: Floats) -> Floats:
    return log_softmax(2 * x @ means.T - (means**2).sum(axis=1), axis=1)


def loss(w: Floats, x: Floats, y: Labels, means: Floats) -> float:
    return -float(_log_probabilities(x @ w.T, means @ w.T)[np.arange(len(y)), y].mean())


def gradient(w: Floats, x: Floats, y: Labels, means: Floats) -> Floats:
    """Of `loss`: 2·Σ a·W(x − μ)(x − μ)ᵀ over rows and classes, with a = 1[y] − p."""
    points, centres = x @ w.T, means @ w.T
    a = -np.exp(_log_probabilities(points, centres))
    a[np.arange(len(y)), y] += 1  # each row now sums to 0, so the terms in xxᵀ cancel
    by_class = a.sum(axis=0)[:, None] * centres - a.T @ points
    return 2 * (by_class.T @ means - (a @ centres).T @ x) / len(y)


def learn_metric(x: Floats, y: Labels, rng: np.random.Generator) -> Floats:
    """W for labels from 0. It starts from the principal directions, at the best scale."""
    x = (x - x.mean(axis=0)).astype(np.float32)
    order = rng.permutation(len(x))
    spare = np.ones(len(x), dtype=bool)
    spare[order[np.unique(y[order], return_index=True)[1]]] = False  # each class keeps a row
    held = order[spare[order]][::HELD_OUT]
    kept = np.setdiff1d(order, held)
    means = np.stack([x[kept[y[kept] == label]].mean(axis=0) for label in range(y.max() + 1)])
    w = np.linalg.eigh(x.T @ x)[1].T[-MOST_ROWS:]
    if not (len(held) and x.any()):
        return w

    def error(w: Floats) -> float:
        return loss(w, x[held], y[held], means)

    scales = (2 ** np.arange(-2, 6, 0.5) / (x**2).sum(axis=1).mean() ** 0.5).tolist()
    best = w = min((scale * w for scale in scales), key=error)
    rate, least, waited = STEP * float((w**2).mean()) ** 0.5, error(w), 0
    first, second, steps = 0 * w, 0 * w, 0
    for _ in range(MOST_EPOCHS):
        for rows in np.array_split(rng.permutation(kept), max(8, len(kept) // BATCH)):
            if len(rows):
                slope, steps = gradient(w, x[rows], y[rows], means), steps + 1
                first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
                size = np.sqrt(second / (1 - 0.999**steps)) + 1e-12
                w = w - rate * first / (1 - 0.9**steps) / size
        waited += 1
        if (now := error(w)) < least:
            best, least, waited = w, now, 0
        if waited == PATIENCE:
            break
    return best


class Mensink(WithMeans):
    metric: Floats | None = None

    def learn(self, x: Floats, y: Labels) -> None:
        self.update_means(x := unit(x), y)
        if self.metric is None:
            self.metric = learn_metric(x, y, np.random.default_rng(self.seed))
        centres = self.means @ self.metric.T
        self.weights, self.biases = 2 * (centres @ self.metric).T, -(centres**2).sum(axis=1)


BASELINE = Mensink
