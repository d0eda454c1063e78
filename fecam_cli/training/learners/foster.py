"""`foster`: Wang et al., "Feature Boosting and Compression" (ECCV 2022).

First a second backbone learns beside the frozen one, under a head on both features:

    loss = CE of (logits / w) + CE of a side head on the new features + KD

Then one network distils from the two, with the teacher's probabilities multiplied by w. For a class
of n images, w is (1 − β) / (1 − βⁿ), scaled to a mean of 1. That one network is kept and tested.
PyCIL tests the two.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner, Phase, distillation
from fecam_cli.training.networks import Classifier, LinearHead
from fecam_cli.training.trainer import Batch


class Foster(Learner):
    weight_decay = 5e-4
    milestones = None
    temperature = 2.0
    boosting_beta = 0.96
    compression_beta = 0.97
    compression_epochs = 130
    KEEPS_EXEMPLARS = True

    counts: Tensor  # of each class's images in this task

    def grow(self) -> None:
        if self.task.number:
            self.booster = Classifier(
                copy.deepcopy(self.network.backbone),
                self.network.head.widened(self.task.classes, 2 * self.feature_dim),
            )
            self.side_head = LinearHead(self.feature_dim, self.task.classes)
        super().grow()

    def begin(self) -> None:
        counts = np.bincount(self.task.labels(self.task.rows))
        self.counts = torch.as_tensor(counts).to(self.side_head.bias)

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.booster, self.side_head])
        yield Phase(
            learns=[self.network],
            loss=self.compression_loss,
            epochs=self.compression_epochs,
            weight_decay=0.0,
        )

    def _class_weights(self, beta: float) -> Tensor:
        weights = (1 - beta) / (1 - beta**self.counts)
        return weights / weights.mean()

    def _boosted(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the old features, the new features, and the logits of both together."""
        old, new = self.previous.features(images), self.booster.features(images)
        return old, new, self.booster.logits(torch.cat([old, new], dim=1))

    def loss(self, batch: Batch) -> Tensor:
        old, new, logits = self._boosted(batch.images)
        return (
            nnf.cross_entropy(logits / self._class_weights(self.boosting_beta), batch.labels)
            + nnf.cross_entropy(self.side_head(new), batch.labels)
            + distillation(logits[:, : self.task.old], self.previous.logits(old), self.temperature)
        )

    def compression_loss(self, batch: Batch) -> Tensor:
        *_, logits = self._boosted(batch.images)
        shift = self.temperature * self._class_weights(self.compression_beta).log()
        return distillation(self.network(batch.images), logits + shift, self.temperature)

    def finish(self) -> None:
        if self.task.number:
            del self.booster, self.side_head, self.counts


LEARNER = Foster
