"""`ewc`: Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks" (PNAS 2017).

    loss = CE among the task's own classes + weight / 2 · Σ F·(θ − θ_old)²

F is the mean square of each batch's gradient of CE, up to `cap`. After each task it becomes
r·F_old + (1 − r)·F.
"""

import copy

import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner
from fecam_cli.training.trainer import Batch


class Ewc(Learner):
    epochs = 180
    milestones = (70 / 180, 120 / 180, 150 / 180)
    weight = 1000.0
    cap = 1e-4
    TAKES_DOMAINS = True

    fisher: Tensor  # for all the old parameters, in a row

    def loss(self, batch: Batch) -> Tensor:
        pairs = zip(self.network.parameters(), self.previous.parameters(), strict=True)
        change = torch.cat([(new[: len(old)] - old).flatten() for new, old in pairs])
        penalty = (self.fisher * change.square()).sum() / 2
        return self.task_loss(self.network(batch.images), batch) + self.weight * penalty

    def _fisher_of_task(self) -> list[Tensor]:
        """Return F of the task's images, for each parameter."""
        network = copy.deepcopy(self.network).train(not self.task.is_pretrained).requires_grad_()
        parameters = list(network.parameters())
        sums, count = [torch.zeros_like(parameter) for parameter in parameters], 0
        for batch in self.task.batches(self.task.rows, self.batch_size):
            loss = nnf.cross_entropy(network(batch.images), batch.labels)
            for total, gradient in zip(sums, torch.autograd.grad(loss, parameters), strict=True):
                total += gradient.square()
            count += 1
        return [(total / count).clamp(max=self.cap) for total in sums]

    def finish(self) -> None:
        fishers = self._fisher_of_task()
        if self.task.number:
            olds = list(self.previous.parameters())
            earlier = self.fisher.split([old.numel() for old in olds])
            for fisher, old, before in zip(fishers, olds, earlier, strict=True):
                fisher[: len(old)].lerp_(before.view(old.shape), self.task.old_share)
        self.fisher = torch.cat([fisher.flatten() for fisher in fishers])


LEARNER = Ewc
