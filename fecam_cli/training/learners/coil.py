"""`coil`: Zhou et al., "Co-Transport for Class-Incremental Learning" (ACM Multimedia 2021).

    loss = (1 − r) · CE + r · KD + transport_weight · a term of transport

The head is a cosine head. An optimal transport between the old and the new classes' means carries
its directions from the one group to the other. The new directions start from the carried old ones,
and distil from those in the first epoch. Later, the new directions are carried back, and must give
the last network's answers, with a weight of (epoch / epochs)².

Old means come from the exemplars. PyCIL takes the first ones from all the old images.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner, distillation
from fecam_cli.training.networks import CosineHead
from fecam_cli.training.trainer import Batch

STEPS_BETWEEN_TRANSPORTS = 30
SINKHORN_ROUNDS = 200


def transport(sources: Tensor, targets: Tensor, entropy: float) -> Tensor:
    """Return how much of each target comes from each source, (targets, sources), by Sinkhorn."""
    plan = -torch.cdist(targets, sources, p=3) / entropy  # as logarithms
    for _ in range(SINKHORN_ROUNDS):
        plan = plan.log_softmax(dim=0).log_softmax(dim=1)
    return plan.exp()


class Coil(Learner):
    epochs = 160
    weight_decay = 5e-4
    milestones = (80 / 160, 120 / 160)
    temperature = 2.0
    entropy = 0.464
    transport_weight = 1e-3
    KEEPS_EXEMPLARS = True

    carried: Tensor  # directions: for the new classes in the first epoch, and then for the old

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(backbone, feature_dim)
        self.network.head = CosineHead(feature_dim, 0)

    @torch.no_grad()
    def _carry(self, sources: slice, targets: slice) -> Tensor:
        """Return directions for the target classes, made of those of the source classes."""
        means = self.task.mean_directions(self.network, self.task.rows)
        plan = transport(means[sources], means[targets], self.entropy)
        return (plan @ nnf.normalize(self.network.head.directions[sources])).float()

    def begin(self) -> None:
        old, directions = self.task.old, self.network.head.directions
        self.carried = self._carry(slice(old), slice(old, None))
        stretch = directions[:old].norm(dim=1).mean() / self.carried.norm(dim=1).mean()
        directions[old:] = stretch * self.carried

    def loss(self, batch: Batch) -> Tensor:
        old, temperature = self.task.old, self.temperature
        if batch.epoch and batch.step % STEPS_BETWEEN_TRANSPORTS == 0:
            self.carried = self._carry(slice(old, None), slice(old))
        features = self.network.features(batch.images)
        logits, old_logits = self.network.logits(features), self.previous(batch.images)
        cosines = (nnf.normalize(features) @ nnf.normalize(self.carried).T).float()
        if batch.epoch:
            term = (batch.epoch / batch.epochs) ** 2 * distillation(
                cosines, old_logits, temperature
            )
        else:
            term = distillation(logits[:, old:], cosines, temperature)
        kept = distillation(logits[:, :old], old_logits, temperature)
        loss = torch.lerp(nnf.cross_entropy(logits, batch.labels), kept, self.task.old_share)
        return loss + self.transport_weight * term

    def finish(self) -> None:
        if self.task.number:
            del self.carried


LEARNER = Coil
