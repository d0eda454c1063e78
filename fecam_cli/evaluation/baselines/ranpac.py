"""`ranpac`: ridge regression on a wide, fixed, random ReLU projection."""

import numpy as np
from scipy import linalg

from fecam_cli.classifier.backend import Floats
from fecam_cli.evaluation.baselines import BLOCK_ROWS, Baseline, Labels

RANPAC_WIDTH = 10_000
RANPAC_RIDGES = 10.0 ** np.arange(-8, 9)


def _try_solve(gram: Floats, targets: Floats, ridge: float) -> Floats | None:
    """Return (gram + ridge·I)⁻¹·targets, or None if rounding hides the ridge.

    Only the lower triangle of `gram` is read.
    """
    matrix = gram.copy(order="F")
    matrix[np.diag_indices_from(matrix)] += ridge
    try:
        factor = linalg.cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
    except linalg.LinAlgError:
        return None
    return linalg.cho_solve(factor, targets, check_finite=False)


def _solve(gram: Floats, targets: Floats, ridge: float) -> Floats:
    """Solve the ridge regression, raising the ridge tenfold until the matrix is definite."""
    solutions = (_try_solve(gram, targets, each) for each in ridge * 10.0 ** np.arange(30))
    return next(solution for solution in solutions if solution is not None)


class Ranpac(Baseline):
    """RanPAC's head. H is the projected features, and Y the one-hot labels.

    While the samples are few, it holds them and solves the dual problem, which has the same answer.
    """

    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(RANPAC_WIDTH, classes, seed)
        self.rng = np.random.default_rng(seed)
        self.projection = self.rng.standard_normal((feature_dim, RANPAC_WIDTH), dtype=np.float32)
        self.waiting: list[tuple[Floats, Floats]] = []  # samples and targets
        self.products: tuple[Floats, Floats] | None = None  # HᵀH, as its lower triangle, and HᵀY

    def transform(self, x: Floats) -> Floats:
        return np.maximum(x @ self.projection, 0).astype(np.float64)

    def stored_bytes(self) -> int:
        """Return the size of what the method keeps, which is the products and no sample."""
        products = 8 * RANPAC_WIDTH**2 + self.weights.nbytes
        return self.projection.nbytes + self.weights.nbytes + self.biases.nbytes + products

    def _accumulate(
        self, x: Floats, targets: Floats, before: tuple[Floats, Floats] | None = None
    ) -> tuple[Floats, Floats]:
        """Return HᵀH and HᵀY of these samples, added in place to any from `before`."""
        gram, sums = before or (np.zeros((RANPAC_WIDTH, RANPAC_WIDTH), order="F"), 0 * self.weights)
        for start in range(0, len(x), BLOCK_ROWS):
            h = self.transform(x[start : start + BLOCK_ROWS])
            linalg.blas.dsyrk(1, h.T, beta=1, c=gram, lower=True, overwrite_c=True)
            sums += h.T @ targets[start : start + BLOCK_ROWS]
        return gram, sums

    def _choose_ridge(self, x: Floats, targets: Floats) -> float:
        """Return the ridge that best predicts a fifth of a task's samples from the others."""
        held, kept = np.split(self.rng.permutation(len(x)), [len(x) // 5])
        probes = self.transform(x[held])
        gram: Floats
        if len(kept) < RANPAC_WIDTH:  # the dual problem is the smaller one
            h = self.transform(x[kept])
            probes = probes @ h.T
            gram = (h @ h.T).T
            sums = targets[kept]
        else:
            gram, sums = self._accumulate(x[kept], targets[kept])

        def error(ridge: float) -> float:
            solution = _try_solve(gram, sums, ridge)
            return np.inf if solution is None else ((probes @ solution - targets[held]) ** 2).sum()

        return min(RANPAC_RIDGES[::-1], key=error)

    def learn(self, x: Floats, y: Labels) -> None:
        """Solve the regression again over all tasks, with a ridge that is chosen on this one."""
        targets: Floats = (y[:, None] == np.arange(len(self.biases))).astype(np.float64)
        ridge = self._choose_ridge(x, targets)
        self.waiting.append((x, targets))
        x, targets = map(np.concatenate, zip(*self.waiting, strict=True))
        if self.products is None and 2 * len(x) <= RANPAC_WIDTH:
            h = self.transform(x)
            self.weights = h.T @ _solve((h @ h.T).T, targets, ridge)
        else:
            self.products = self._accumulate(x, targets, self.products)
            self.waiting = []
            self.weights = _solve(*self.products, ridge)


BASELINE = Ranpac
