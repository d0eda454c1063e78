"""`der`: Yan et al., "Dynamically Expandable Representation" (CVPR 2021), without its pruning.

Each task adds a copy of the last backbone. The old ones are frozen, and all features are joined.

    loss = CE + side_weight · CE of a side head

The side head sees only the new features, and takes all old classes for one. Then the head is
scaled as in `wa`, as PyCIL does. The paper trains a new head on balanced images.
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.training.learner import Learner, Phase
from fecam_cli.training.networks import LinearHead
from fecam_cli.training.trainer import Batch


class Expanding(nn.Module):
    """A backbone that learns, whose features come after those of its frozen earlier copies."""

    def __init__(self, newest: nn.Module) -> None:
        super().__init__()
        self.newest, self.frozen = newest, nn.ModuleList()

    def expand(self) -> None:
        self.frozen.append(copy.deepcopy(self.newest))

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([backbone(images) for backbone in (*self.frozen, self.newest)], dim=1)


class Der(Learner):
    milestones = (80 / 170, 120 / 170, 150 / 170)
    side_weight = 1.0
    KEEPS_EXEMPLARS = True
    NEEDS_PREVIOUS = False
    EXPANDING = Expanding

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(self.EXPANDING(backbone), feature_dim)

    def grow(self) -> None:
        task, network = self.task, self.network
        network.head = network.head.widened(task.classes, (task.number + 1) * self.feature_dim)
        if task.number:
            network.backbone.expand()
            self.side_head = LinearHead(self.feature_dim, 1 + task.classes - task.old)

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.network.backbone.newest, self.network.head, self.side_head])

    def loss(self, batch: Batch) -> Tensor:
        features = self.network.features(batch.images)
        side_logits = self.side_head(features[:, -self.feature_dim :])
        side = nnf.cross_entropy(side_logits, (batch.labels - self.task.old + 1).clamp(min=0))
        loss = nnf.cross_entropy(self.network.logits(features), batch.labels)
        return loss + self.side_weight * side

    def finish(self) -> None:
        if self.task.number:
            self.network.head.align(self.task.old)
            del self.side_head


LEARNER = Der
