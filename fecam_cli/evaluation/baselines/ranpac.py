"""`ranpac`: ridge regression on a wide, fixed, random ReLU projection."""

import numpy as np
from scipy import linalg

from fecam_cli.classifier.backend import Floats
from fecam_cli.evaluation.baselines import BLOCK_ROWS, Baseline, Labels

RANPAC_WIDTH = 10_000
RANPAC_RIDGES = 10.0 ** np.arange(-8, 9)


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
    def __init__(self, feature_dim: int, classes: int, seed: int) -> None:
        super().__init__(RANPAC_WIDTH, classes, seed)
        self.rng = np.random.default_rng(seed)
        self.projection = self.rng.standard_normal((feature_dim, RANPAC_WIDTH), dtype=np.float32)
        self.gram = np.zeros((RANPAC_WIDTH, RANPAC_WIDTH), order="F")  # its lower triangle
        self.sums = np.zeros((RANPAC_WIDTH, classes))

    def view(self, x: Floats) -> Floats:
        return np.maximum(x @ self.projection, 0).astype(np.float64)

    def _accumulate(self, gram: Floats, sums: Floats, x: Floats, targets: Floats) -> None:
        for start in range(0, len(x), BLOCK_ROWS):
            h = self.view(x[start : start + BLOCK_ROWS])
            linalg.blas.dsyrk(1, h.T, beta=1, c=gram, lower=True, overwrite_c=True)
            sums += h.T @ targets[start : start + BLOCK_ROWS]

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


BASELINE = Ranpac
