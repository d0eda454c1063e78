"""`finetune-network`: the whole network learns each task, and nothing holds it back.

    loss = CE among the task's own classes

It is the lower bound of Li and Hoiem, "Learning without Forgetting" (ECCV 2016).
"""

from torch import Tensor

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class FinetuneNetwork(Learner):
    epochs = 80
    milestones = (40 / 80, 70 / 80)
    NEEDS_PREVIOUS = False
    TAKES_DOMAINS = True

    def loss(self, batch: Batch) -> Tensor:
        return self.task_loss(self.network(batch.images), batch)


LEARNER = FinetuneNetwork
