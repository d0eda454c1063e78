"""`il2a`: Zhu et al., "Class-Incremental Learning via Dual Augmentation" (NeurIPS 2021).

Mixes of two images of different classes join each batch. Each pair of the task's classes is a
class of its own until the task ends.

    loss = CE + feature_weight · ‖Z − Z_old‖ + mean_weight · CE on old means

For the mean of class c, logit j gains strength / 2 · (w_j − w_c)ᵀ Σ_c (w_j − w_c). That bounds the
expected loss on points drawn from the class's Gaussian.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fecam_cli.training.learner import Phase
from fecam_cli.training.learners.with_means import WithMeans
from fecam_cli.training.networks import LinearHead
from fecam_cli.training.trainer import Batch

MIX_CONCENTRATION = 20.0  # of the Beta distribution of an image's share in a mix


class Il2a(WithMeans):
    strength = 2.5
    mixes = 4  # rounds in which each image of a batch may be mixed with another

    covariances: Tensor

    def grow(self) -> None:
        super().grow()
        new = self.task.classes - self.task.old
        self.pair_head = LinearHead(self.feature_dim, new * (new - 1) // 2)

    def phases(self) -> Iterator[Phase]:
        yield Phase(learns=[self.network, self.pair_head])

    def summarize(self, classes: list[Tensor]) -> None:
        super().summarize(classes)
        covariances = [each.T.cov(correction=min(1, len(each) - 1)) for each in classes]
        self.extend("covariances", covariances)

    def with_mixes(self, batch: Batch) -> Batch:
        """Return the batch with its mixes, whose labels follow those of the real classes."""
        images, labels, count = batch.images, batch.labels, len(batch.labels)
        first = torch.arange(count).repeat(self.mixes).to(labels.device)
        second = torch.cat([torch.randperm(count) for _ in range(self.mixes)]).to(labels.device)
        differ = labels[first] != labels[second]
        first, second = first[differ], second[differ]
        beta = torch.distributions.Beta(MIX_CONCENTRATION, MIX_CONCENTRATION)
        shares = beta.sample((len(first), 1, 1, 1)).to(images.device)
        shares = shares.where((shares - 0.5).abs() <= 0.1, 0.5)
        mixed = torch.lerp(images[second], images[first], shares)
        pairs = torch.stack([labels[first], labels[second]]) - self.task.old
        low, high = pairs.sort(dim=0).values
        pair_labels = self.task.classes + high * (high - 1) // 2 + low
        return Batch(torch.cat([images, mixed]), torch.cat([labels, pair_labels]))

    def loss(self, batch: Batch) -> Tensor:
        batch = self.with_mixes(batch)
        features = self.network.features(batch.images)
        logits = torch.cat([self.network.logits(features), self.pair_head(features)], dim=1)
        loss = self.cross_entropy(logits, batch.labels)
        if not self.task.number:
            return loss
        change = torch.dist(features, self.previous.features(batch.images))
        old, weights = self.old_labels(self.batch_size), self.network.head.weight
        gaps = weights - weights[old, None]  # (drawn, classes, D)
        spread = (gaps @ self.covariances[old] * gaps).sum(dim=2)
        widened = self.network.logits(self.means[old]) + self.strength / 2 * spread
        rehearsal = self.cross_entropy(widened, old)
        return loss + self.feature_weight * change + self.mean_weight * rehearsal

    def finish(self) -> None:
        super().finish()
        del self.pair_head


LEARNER = Il2a
