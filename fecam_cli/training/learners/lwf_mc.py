"""`lwf-mc`: LwF as it is run in Rebuffi et al., "iCaRL" (CVPR 2017), with that paper's settings.

    loss = Σ over the classes of the binary cross-entropy of each logit / max(100, classes)

A new class's target is 1 or 0, and an old class's is the last network's sigmoid. The first task
has the same loss, so it is the method's own.
"""

from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class LwfMc(Learner):
    epochs = 70
    lr = 2.0
    weight_decay = 1e-5
    milestones = (49 / 70, 63 / 70)
    FIRST_TASK = "own"

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        targets = nnf.one_hot(batch.labels, self.task.classes).float()
        if self.task.number:
            targets[:, : self.task.old] = self.previous(batch.images).sigmoid()
        # The published rate is for a mean over 100 outputs, however many classes have come.
        total = nnf.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return total / (len(logits) * max(100, self.task.classes))


LEARNER = LwfMc
