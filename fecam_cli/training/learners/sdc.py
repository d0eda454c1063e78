"""`sdc`: Yu et al., "Semantic Drift Compensation for Class-Incremental Learning" (CVPR 2020).

It answers by the nearest class mean of unit features. After a task, each old mean μ moves by

    Σ w·(z_new − z_old) / Σ w,  with w = exp(−‖z_old − μ‖² / 2σ²)

over the task's images, where z are their features in the old and the new network, and σ is
`width`. The network learns as in `lwf`. The paper trains it with a triplet loss.
"""

import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learners.lwf import Lwf


class Sdc(Lwf):
    width = 0.3
    TAKES_DOMAINS = False

    means: Tensor

    def finish(self) -> None:
        task = self.task
        after = nnf.normalize(task.features(self.network, task.rows))
        means = torch.stack([each.mean(dim=0) for each in task.by_class(after, task.rows)])
        if task.number:
            before = nnf.normalize(task.features(self.previous, task.rows))
            weights = (-torch.cdist(self.means, before).square() / (2 * self.width**2)).softmax(1)
            means = torch.cat([self.means + weights @ (after - before), means])
        self.means = means

    def scores(self, images: Tensor) -> Tensor:
        return -torch.cdist(nnf.normalize(self.network.features(images)), self.means)


LEARNER = Sdc
