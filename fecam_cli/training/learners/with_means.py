"""What `pass`, `il2a` and `ssre` share: old classes are rehearsed from their mean features."""

import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner


class WithMeans(Learner):
    """A learner that keeps each class's mean feature. Its logits are divided by `temperature`."""

    epochs = 101
    optimizer = "adam"
    lr = 0.001
    batch_size = 64
    milestones = (45 / 101, 90 / 101)
    temperature = 0.1
    feature_weight = 10.0
    mean_weight = 10.0
    FIRST_TASK = "own"

    means: Tensor

    def cross_entropy(self, logits: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        return nnf.cross_entropy(logits / self.temperature, labels, reduction=reduction)

    def old_labels(self, count: int) -> Tensor:
        """Draw labels of old classes."""
        return torch.randint(self.task.old, (count,), device=self.means.device)

    def summarize(self, classes: list[Tensor]) -> None:
        """Keep what is needed of each new class's features."""
        self.extend("means", [features.mean(dim=0) for features in classes])

    def finish(self) -> None:
        task = self.task
        self.summarize(task.by_class(task.features(self.network, task.rows), task.rows))
