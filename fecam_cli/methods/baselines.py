"""Other classifiers on frozen features. Each is shown one task at a time and keeps what it may.

Labels are columns: classes are numbered in the order in which they arrive.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.transforms import unit

Labels = NDArray[np.int64]

LDA_SHRINKAGE = 1e-4
RANPAC_WIDTH = 10_000
RANPAC_RIDGES = 10.0 ** np.arange(-8, 9)
RANPAC_BLOCK = 4096  # rows projected at once
HEAD_EPOCHS = 10


class Baseline(ABC):
    """A linear head on some view of the features."""

    bound = False

    def __init__(self, width: int, classes: int, seed: int) -> None:
        self.seed = seed
        self.weights: Floats = np.zeros((width, classes))
        self.biases = np.zeros(classes)

    def view(self, x: Floats) -> Floats:
        return unit(x)

    @abstractmethod
    def learn(self, x: Floats, y: Labels) -> None: ...

    def distances(self, x: Floats, classes: int) -> Floats:
        """Negated scores, so that the least wins."""
        blocks = np.array_split(x, len(x) // RANPAC_BLOCK + 1)
        scores = [self.view(block) @ self.weights[:, :classes] for block in blocks]
        return -(np.concatenate(scores) + self.biases[:classes])

    def stored_bytes(self) -> int:
        """All that is kept between tasks."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))


class _WithMeans(Baseline):
    def __init__(self, width: int, classes: int, seed: int) -> None:
        super().__init__(width, classes, seed)
        self.counts = np.zeros(classes)
        self.means = np.zeros((classes, width))

    def update_means(self, x: Floats, y: Labels) -> None:
        for label in np.unique(y):
            rows = x[y == label].astype(np.float64)
            self.counts[label] += len(rows)
            self.means[label] += (rows - self.means[label]).sum(axis=0) / self.counts[label]


class Lda(_WithMeans):
    """One within-class covariance: the batch form of streaming LDA."""

    def __init__(self, width: int, classes: int, seed: int) -> None:
        super().__init__(width, classes, seed)
        self.products = np.zeros((width, width))

    def view(self, x: Floats) -> Floats:
        return x

    def learn(self, x: Floats, y: Labels) -> None:
        self.update_means(x, y)
        x = x.astype(np.float64)
        self.products += x.T @ x
        within = (self.products - self.means.T * self.counts @ self.means) / self.counts.sum()
        shrunk = (1 - LDA_SHRINKAGE) * within + LDA_SHRINKAGE * np.eye(len(within))
        self.weights = np.linalg.solve(shrunk, self.means.T)
        self.biases = -0.5 * np.vecdot(self.means, self.weights.T)


def _one_against_rest(x: Floats, y: Labels, seed: int) -> tuple[Floats, Floats]:
    """Linear SVMs: a column of weights and a bias for each class in `y`."""
    svm = LinearSVC(C=1, dual=True, tol=0.1, random_state=seed)  # LIBLINEAR's own tolerance
    svm.fit(unit(x), y)
    signs = [-1, 1] if len(svm.classes_) == 2 else 1  # two classes share one machine
    return svm.coef_.T * signs, svm.intercept_ * signs


class Fetril(_WithMeans):
    """Each old class borrows the features of the nearest new one, moved onto its own mean."""

    def learn(self, x: Floats, y: Labels) -> None:
        self.update_means(x, y)
        new, seen = np.unique(y), np.flatnonzero(self.counts)
        features, labels = [x], [y]
        for old in np.setdiff1d(seen, new):
            donor = new[np.linalg.norm(self.means[new] - self.means[old], axis=1).argmin()]
            features.append(x[y == donor] + (self.means[old] - self.means[donor]).astype(x.dtype))
            labels.append(np.full(len(features[-1]), old))
        if len(seen) > 1:
            head = _one_against_rest(np.concatenate(features), np.concatenate(labels), self.seed)
            self.weights[:, seen], self.biases[seen] = head


class Deesil(Baseline):
    """One SVM per class, trained once, against the other classes of its own task."""

    def learn(self, x: Floats, y: Labels) -> None:
        present = np.unique(y)
        if len(present) < 2:
            raise FecamError("deesil needs at least 2 classes in every task: raise --increment")
        if (fresh := ~self.weights[:, present].any(axis=0)).any():
            weights, biases = _one_against_rest(x, y, self.seed)
            self.weights[:, present[fresh]] = weights[:, fresh]
            self.biases[present[fresh]] = biases[fresh]


def _ridge(gram: Floats, targets: Floats, ridge: float) -> Floats | None:
    """(gram + ridge·I)⁻¹·targets, or none if rounding hides the ridge. Reads the lower triangle."""
    matrix = gram.copy(order="F")
    matrix[np.diag_indices_from(matrix)] += ridge
    try:
        factor = linalg.cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
    except linalg.LinAlgError:
        return None
    return linalg.cho_solve(factor, targets, check_finite=False)


class Ranpac(Baseline):
    """Ridge regression on a wide, fixed, random ReLU projection."""

    def __init__(self, width: int, classes: int, seed: int) -> None:
        super().__init__(RANPAC_WIDTH, classes, seed)
        self.rng = np.random.default_rng(seed)
        self.projection = self.rng.standard_normal((width, RANPAC_WIDTH), dtype=np.float32)
        self.gram = np.zeros((RANPAC_WIDTH, RANPAC_WIDTH), order="F")  # its lower triangle
        self.sums = np.zeros((RANPAC_WIDTH, classes))

    def view(self, x: Floats) -> Floats:
        return np.maximum(x @ self.projection, 0).astype(np.float64)

    def _accumulate(self, gram: Floats, sums: Floats, x: Floats, targets: Floats) -> None:
        for start in range(0, len(x), RANPAC_BLOCK):
            h = self.view(x[start : start + RANPAC_BLOCK])
            linalg.blas.dsyrk(1, h.T, beta=1, c=gram, lower=True, overwrite_c=True)
            sums += h.T @ targets[start : start + RANPAC_BLOCK]

    def learn(self, x: Floats, y: Labels) -> None:
        targets = (y[:, None] == np.arange(len(self.biases))).astype(np.float64)
        held, kept = np.split(self.rng.permutation(len(x)), [len(x) // 5])
        probes = self.view(x[held])
        if len(kept) < len(self.gram):  # the dual problem is the smaller one
            h = self.view(x[kept])
            probes, gram, sums = probes @ h.T, (h @ h.T).T, targets[kept]
            self._accumulate(self.gram, self.sums, x, targets)
        else:
            gram, sums = np.zeros_like(self.gram), np.zeros_like(self.sums)
            self._accumulate(gram, sums, x[kept], targets[kept])
            self._accumulate(self.gram, self.sums, x[held], targets[held])
            self.gram += gram
            self.sums += sums

        def error(ridge: float) -> float:
            solution = _ridge(gram, sums, ridge)
            return np.inf if solution is None else ((probes @ solution - targets[held]) ** 2).sum()

        best = min(RANPAC_RIDGES[::-1], key=error)
        # The whole Gram matrix may need a larger ridge than this task's to stay definite.
        solutions = (_ridge(self.gram, self.sums, r) for r in best * 10.0 ** np.arange(30))
        self.weights = next(solution for solution in solutions if solution is not None)


class Finetune(Baseline):
    """A softmax head, trained by Adam on the current task alone."""

    def __init__(self, width: int, classes: int, seed: int) -> None:
        super().__init__(width, classes, seed)
        self.outputs = np.arange(max(classes, 3))  # two classes would get a single output
        self.head: Any = MLPClassifier((), random_state=np.random.RandomState(seed))

    def view(self, x: Floats) -> Floats:
        return unit(x) * x.shape[1] ** 0.5

    def learn(self, x: Floats, y: Labels) -> None:
        x = self.view(x)
        self.head.batch_size = max(1, min(128, len(x) // 32))
        for _ in range(HEAD_EPOCHS):
            self.head.partial_fit(x, y, classes=self.outputs)
        self.weights, self.biases = self.head.coefs_[0], self.head.intercepts_[0]


class Joint(Finetune):
    """The same head, trained on all tasks so far. It keeps their features, so it is a bound."""

    bound = True

    def __init__(self, width: int, classes: int, seed: int) -> None:
        super().__init__(width, classes, seed)
        self.x = np.empty((0, width), dtype=np.float32)
        self.y = np.empty(0, dtype=np.int64)

    def learn(self, x: Floats, y: Labels) -> None:
        self.x, self.y = np.concatenate([self.x, x]), np.concatenate([self.y, y])
        super().learn(self.x, self.y)


BASELINES: dict[str, Callable[[int, int, int], Baseline]] = {
    "lda": Lda,
    "fetril": Fetril,
    "deesil": Deesil,
    "ranpac": Ranpac,
    "finetune": Finetune,
    "joint": Joint,
}
