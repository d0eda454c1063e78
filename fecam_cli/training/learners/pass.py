"""`pass`: Zhu et al., "Prototype Augmentation and Self-Supervision" (CVPR 2021).

Each image is shown in four rotations, and each rotation of a class is a class of its own.

    loss = CE + feature_weight · ‖Z − Z_old‖ + mean_weight · CE on μ + radius · N(0, I)

Z holds the features of the whole batch, and μ are the means of old classes drawn at random. The
radius is the root of the mean variance of a feature within a class.
"""

import torch
from torch import Tensor

from fecam_cli.training.learners.with_means import WithMeans
from fecam_cli.training.trainer import Batch

ROTATIONS = 4


class Pass(WithMeans):
    variances: Tensor  # of each class, as a mean over the features

    def grow(self) -> None:
        self.network.head = self.network.head.widened(ROTATIONS * self.task.classes)

    def summarize(self, classes: list[Tensor]) -> None:
        super().summarize(classes)
        variances = [each.var(dim=0, correction=min(1, len(each) - 1)).mean() for each in classes]
        self.extend("variances", variances)

    def loss(self, batch: Batch) -> Tensor:
        task, turns = self.task, range(ROTATIONS)
        images = torch.cat([batch.images.rot90(turn, (2, 3)) for turn in turns])
        if batch.images.is_contiguous(memory_format=torch.channels_last):
            images = images.contiguous(memory_format=torch.channels_last)
        labels = torch.cat([ROTATIONS * batch.labels + turn for turn in turns])
        features = self.network.features(images)
        loss = self.cross_entropy(self.network.logits(features), labels)
        if not task.number:
            return loss
        change = torch.dist(features, self.previous.features(images))
        old = self.old_labels(self.batch_size * max(1, task.old // (task.classes - task.old)))
        drawn = self.means[old] + self.variances.mean().sqrt() * torch.randn_like(self.means[old])
        rehearsal = self.cross_entropy(self.network.logits(drawn), ROTATIONS * old)
        return loss + self.feature_weight * change + self.mean_weight * rehearsal

    def scores(self, images: Tensor) -> Tensor:
        return self.network(images)[:, ::ROTATIONS]


LEARNER = Pass
