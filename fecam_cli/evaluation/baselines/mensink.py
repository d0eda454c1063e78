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
LEARNING_RATE = 0.01  # of Adam, as a share of the size of W's entries at the start
HELD_OUT_EVERY = 10  # one row in so many says when to stop


def _log_probabilities(x: Floats, means: Floats) -> Floats:
    """Return the log softmax of minus the squared distances from each row to each mean."""
    return log_softmax(2 * x @ means.T - (means**2).sum(axis=1), axis=1)


def loss(w: Floats, x: Floats, y: Labels, means: Floats) -> float:
    """Return the mean cross-entropy of nearest class means under the metric W."""
    log_probabilities = _log_probabilities(x @ w.T, means @ w.T)
    return -float(log_probabilities[np.arange(len(y)), y].mean())


def gradient(w: Floats, x: Floats, y: Labels, means: Floats) -> Floats:
    """Return the gradient of `loss` in W: 2·Σ a·W(x − μ)(x − μ)ᵀ / n, with a = 1[y] − p.

    The sum runs over rows and classes.
    """
    points, centres = x @ w.T, means @ w.T
    a = -np.exp(_log_probabilities(points, centres))
    a[np.arange(len(y)), y] += 1  # each row now sums to 0, so the terms in xxᵀ cancel
    by_class = a.sum(axis=0)[:, None] * centres - a.T @ points
    return 2 * (by_class.T @ means - (a @ centres).T @ x) / len(y)


def _hold_out(y: Labels, rng: np.random.Generator) -> tuple[Labels, Labels]:
    """Return the rows that are held out and those to train on, which have every class."""
    order = rng.permutation(len(y))
    _, first_of_class = np.unique(y[order], return_index=True)
    held = np.delete(order, first_of_class)[::HELD_OUT_EVERY]
    return held, np.setdiff1d(order, held)


def learn_metric(x: Floats, y: Labels, rng: np.random.Generator) -> Floats:
    """Return the matrix W, trained by Adam until the loss on held-out rows stops falling.

    It starts from the principal directions, at the best scale. Labels count from 0.
    """
    x = (x - x.mean(axis=0)).astype(np.float32)
    held, kept = _hold_out(y, rng)
    means = np.stack([x[kept[y[kept] == label]].mean(axis=0) for label in range(y.max() + 1)])
    w = np.linalg.eigh(x.T @ x).eigenvectors.T[-MOST_ROWS:]
    if not (len(held) and x.any()):
        return w

    def held_out_loss(w: Floats) -> float:
        return loss(w, x[held], y[held], means)

    typical_length = (x**2).sum(axis=1).mean() ** 0.5
    scales = (2 ** np.arange(-2, 6, 0.5) / typical_length).tolist()
    w = min((scale * w for scale in scales), key=held_out_loss)
    rate = LEARNING_RATE * float((w**2).mean()) ** 0.5

    best = w
    best_loss = held_out_loss(w)
    epochs_since_best = 0
    first_moment = np.zeros_like(w)
    second_moment = np.zeros_like(w)
    steps = 0
    for _ in range(MOST_EPOCHS):
        for rows in np.array_split(rng.permutation(kept), max(8, len(kept) // BATCH)):
            if not len(rows):
                continue
            steps += 1
            slope = gradient(w, x[rows], y[rows], means)
            first_moment = 0.9 * first_moment + 0.1 * slope
            second_moment = 0.999 * second_moment + 0.001 * slope**2
            size = np.sqrt(second_moment / (1 - 0.999**steps)) + 1e-12
            w = w - rate * first_moment / (1 - 0.9**steps) / size
        epochs_since_best += 1
        epoch_loss = held_out_loss(w)
        if epoch_loss < best_loss:
            best, best_loss, epochs_since_best = w, epoch_loss, 0
        if epochs_since_best == PATIENCE:
            break
    return best


class Mensink(WithMeans):
    metric: Floats | None = None

    def learn(self, x: Floats, y: Labels) -> None:
        """Update the class means. The first call also learns the metric."""
        x = unit(x)
        self.update_means(x, y)
        if self.metric is None:
            self.metric = learn_metric(x, y, np.random.default_rng(self.seed))
        centres = self.means @ self.metric.T
        self.weights = 2 * (centres @ self.metric).T
        self.biases = -(centres**2).sum(axis=1)


BASELINE = Mensink
