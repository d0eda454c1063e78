"""`bic`: Wu et al., "Large Scale Incremental Learning" (CVPR 2019).

    loss = (1 − r) · CE + r · KD

As many images of each class are held back as make a tenth of an old class's exemplars. Then the
new classes' logits become α·logit + β, with the α and β that give the least CE on those images.
That is the paper's loss: PyCIL takes a softmax before it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.training.batches import Rows
from fecam_cli.training.learner import Phase
from fecam_cli.training.learners.wa import Wa
from fecam_cli.training.networks import Head, LinearHead

PULL = 1e-3  # toward α = 1 and β = 0, so that a few separable images give a finite answer


class CorrectedHead(nn.Module):
    """A linear head with a fixed scale and shift for each logit."""

    scales: Tensor
    shifts: Tensor

    def __init__(self, linear: LinearHead) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("scales", torch.ones(len(linear.bias)))
        self.register_buffer("shifts", torch.zeros(len(linear.bias)))

    def forward(self, features: Tensor) -> Tensor:
        return self.scales * self.linear(features) + self.shifts

    def imitate(self, other: Head, feature_length: float) -> None:
        self.linear.imitate(other, feature_length)

    def widened(self, classes: int) -> "CorrectedHead":
        wider, known = CorrectedHead(self.linear.widened(classes)), len(self.scales)
        wider.scales[:known], wider.shifts[:known] = self.scales, self.shifts
        return wider


def fit_correction(logits: Tensor, labels: Tensor, old: int) -> tuple[float, float]:
    """Return α and β for the logits after the first `old`."""
    change = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")
    logits = logits.cpu().double()

    def loss() -> Tensor:
        optimizer.zero_grad()
        corrected = torch.cat([logits[:, :old], (1 + change[0]) * logits[:, old:] + change[1]], 1)
        total = nnf.cross_entropy(corrected, labels) + PULL * change.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    scale, shift = change.tolist()
    return 1 + scale, shift


class Bic(Wa):
    held_back = 0.1

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(backbone, feature_dim)
        self.network.head = CorrectedHead(self.network.head)

    def held_back_rows(self) -> Rows:
        """Return equally many rows of each class, and at most half of the smallest."""
        task, rng = self.task, np.random.default_rng(self.task.seed)
        labels = task.labels(task.rows)
        wanted = max(1, int(self.held_back * len(task.exemplars) / task.old))
        count = min(wanted, int(np.bincount(labels).min()) // 2)
        classes = (task.rows[labels == label] for label in range(task.classes))
        return np.concatenate([rng.permutation(rows)[:count] for rows in classes])

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.network], rows=np.setdiff1d(self.task.rows, self.held_back_rows()))

    def finish(self) -> None:
        task, head = self.task, self.network.head
        if not task.number:
            return
        rows = self.held_back_rows()
        if len(rows):
            logits = head(task.features(self.network, rows))
            scale, shift = fit_correction(logits, torch.from_numpy(task.labels(rows)), task.old)
            head.scales[task.old :], head.shifts[task.old :] = scale, shift


LEARNER = Bic
