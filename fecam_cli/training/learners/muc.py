"""`muc`: Liu et al., "More Classifiers, Less Forgetting" (ECCV 2020), on LwF, as in their code.

    loss = (1 − r) · CE among the task's own classes + r · (KD + the side heads' mean KD)

After each task, some side heads learn it on the frozen backbone, while they come to disagree on
unlabelled images. The next task distils from them.

    side loss = Σ CE of each head − Σ over pairs of heads of mean |softmax − softmax|

The paper's unlabelled images are SVHN. `unlabelled` names a folder of such images. Without it they
are crops of the two photos that come with scikit-learn.
"""

import copy
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.errors import UsageError
from fecam_cli.training.images import unlabelled_images
from fecam_cli.training.learner import Learner, Phase, distillation
from fecam_cli.training.networks import LinearHead
from fecam_cli.training.trainer import Batch

UNLABELLED_IMAGES = 2000


class Muc(Learner):
    epochs = 200
    weight_decay = 5e-4
    milestones = (120 / 200, 160 / 200, 180 / 200)
    temperature = 2.0
    heads = 3
    side_epochs = 80
    side_milestones = (40 / 80, 60 / 80, 70 / 80)
    unlabelled: str | None = None

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(backbone, feature_dim)
        if self.unlabelled and not Path(str(self.unlabelled)).expanduser().exists():
            raise UsageError(f"{self.unlabelled} does not exist", "name a folder of images")

    def grow(self) -> None:
        super().grow()
        if self.task.number:
            self.old_side_heads = self.side_heads
            self.previous_side_heads = copy.deepcopy(self.side_heads)
        size = self.task.classes - self.task.old
        heads = (LinearHead(self.feature_dim, size) for _ in range(self.heads))
        self.side_heads: nn.ModuleList = nn.ModuleList(heads)

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.network, self.old_side_heads])

    def later_phases(self) -> Iterator[Phase]:
        images = unlabelled_images(self.unlabelled, UNLABELLED_IMAGES, like=self.task.images)
        unlabelled = images.apply(self.network.features, self.network)
        yield Phase(
            learns=[self.side_heads],
            loss=lambda batch: self.side_loss(batch, self._some_of(unlabelled, len(batch.labels))),
            epochs=self.side_epochs,
            milestones=self.side_milestones,
        )

    @staticmethod
    def _some_of(features: Tensor, count: int) -> Tensor:
        return features[torch.randint(len(features), (count,), device=features.device)]

    def loss(self, batch: Batch) -> Tensor:
        features = self.network.features(batch.images)
        old_features = self.previous.features(batch.images)
        logits, old_logits = self.network.logits(features), self.previous.logits(old_features)
        kept = distillation(logits[:, : self.task.old], old_logits, self.temperature)
        for head, old_head in zip(self.old_side_heads, self.previous_side_heads, strict=True):
            side = distillation(head(features), old_head(old_features), self.temperature)
            kept = kept + side / self.heads
        return torch.lerp(self.task_loss(logits, batch), kept, self.task.old_share)

    def side_loss(self, batch: Batch, unlabelled: Tensor) -> Tensor:
        features, labels = self.network.features(batch.images), batch.labels - self.task.old
        terms = [nnf.cross_entropy(head(features), labels) for head in self.side_heads]
        chances = [head(unlabelled).float().softmax(dim=1) for head in self.side_heads]
        terms += [-(a - b).abs().mean() for a, b in combinations(chances, 2)]
        return torch.stack(terms).sum()

    def finish(self) -> None:
        if self.task.number:
            del self.old_side_heads, self.previous_side_heads


LEARNER = Muc
