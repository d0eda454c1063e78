"""`lwf`: Li and Hoiem, "Learning without Forgetting" (ECCV 2016).

loss = CE among the task's own classes + weight · KD
"""

from torch import Tensor

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class Lwf(Learner):
    epochs = 250
    milestones = (60 / 250, 120 / 250, 180 / 250, 220 / 250)
    weight = 3.0
    temperature = 2.0
    TAKES_DOMAINS = True

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        kept = self.distillation_loss(logits, batch, self.temperature)
        return self.task_loss(logits, batch) + self.weight * kept


LEARNER = Lwf
