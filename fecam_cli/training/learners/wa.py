"""`wa`: Zhao et al., "Maintaining Discrimination and Fairness" (CVPR 2020).

    loss = (1 − r) · CE + r · KD

Then the new classes' weights in the head are scaled to the mean length of the old classes'.
"""

import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class Wa(Learner):
    milestones = (60 / 170, 100 / 170, 140 / 170)
    temperature = 2.0
    KEEPS_EXEMPLARS = True

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        kept = self.distillation_loss(logits, batch, self.temperature)
        return torch.lerp(nnf.cross_entropy(logits, batch.labels), kept, self.task.old_share)

    def finish(self) -> None:
        if self.task.number:
            self.network.head.align(self.task.old)


LEARNER = Wa
