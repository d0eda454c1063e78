"""`icarl`: Rebuffi et al., "Incremental Classifier and Representation Learning" (CVPR 2017).

    loss = CE + KD

It answers by the nearest mean of each class's exemplars, at unit length. The loss is PyCIL's, with
which later papers run it. The paper's own has sigmoids, as in `lwf-mc`.
"""

import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class Icarl(Learner):
    temperature = 2.0
    KEEPS_EXEMPLARS = True
    TAKES_DOMAINS = True

    means: Tensor

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(batch.images)
        kept = self.distillation_loss(logits, batch, self.temperature)
        return nnf.cross_entropy(logits, batch.labels) + kept

    def finish(self) -> None:
        self.means = self.task.mean_directions(self.network, self.exemplars)

    def scores(self, images: Tensor) -> Tensor:
        return -torch.cdist(nnf.normalize(self.network.features(images)), self.means)


LEARNER = Icarl
