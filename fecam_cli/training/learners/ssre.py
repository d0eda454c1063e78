"""`ssre`: Zhu et al., "Self-Sustaining Representation Expansion" (CVPR 2022).

After the first task the backbone is frozen. A 1×1 branch beside each 3×3 convolution learns, and
is folded into that convolution when the task ends.

    loss = mean (1 − s) · CE + feature_weight · Σ s · ‖z − z_old‖ + mean_weight · CE on old means

s is the cosine of an image's feature z to the nearest old mean, and has no gradient.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as nnf

from fecam_cli.errors import UsageError
from fecam_cli.training.learner import Phase
from fecam_cli.training.learners.with_means import WithMeans
from fecam_cli.training.trainer import Batch


class Ssre(WithMeans):
    weight_decay = 5e-4
    batch_size = 128
    feature_weight = 1.0

    def _kernels(self) -> dict[str, Tensor]:
        """Return the weights of the backbone's 3×3 convolutions, by name."""
        parameters = self.network.backbone.named_parameters()
        return {name: weight for name, weight in parameters if weight.shape[2:] == (3, 3)}

    def _folded(self) -> dict[str, Tensor]:
        """Return each kernel with its branch added at the centre, which is the same function."""
        pairs = zip(self._kernels().items(), self.branches, strict=True)
        return {name: kernel + nnf.pad(branch, (1, 1, 1, 1)) for (name, kernel), branch in pairs}

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        super().build(backbone, feature_dim)
        if not self._kernels():
            raise UsageError("ssre needs a backbone with 3x3 convolutions", "choose a ResNet")

    def grow(self) -> None:
        super().grow()
        if self.task.number:
            shapes = (kernel.shape[:2] for kernel in self._kernels().values())
            self.branches = nn.ParameterList(torch.zeros(*shape, 1, 1) for shape in shapes)

    def phases(self) -> Iterator[Phase]:
        if self.task.number:
            yield Phase(learns=[self.branches, self.network.head])
        else:
            yield Phase(learns=[self.network])

    def loss(self, batch: Batch) -> Tensor:
        network = self.network
        if not self.task.number:
            return self.cross_entropy(network(batch.images), batch.labels)
        features = functional_call(network.backbone, self._folded(), (batch.images,)).float()
        cosines = nnf.normalize(features.detach()) @ nnf.normalize(self.means).T
        likeness = cosines.amax(dim=1).float()
        losses = self.cross_entropy(network.logits(features), batch.labels, reduction="none")
        changes = (features - self.previous.features(batch.images)).norm(dim=1)
        old = self.old_labels(self.batch_size)
        return (
            ((1 - likeness) * losses).mean()
            + self.feature_weight * (likeness * changes).sum()
            + self.mean_weight * self.cross_entropy(network.logits(self.means[old]), old)
        )

    def finish(self) -> None:
        if self.task.number:
            self.network.backbone.load_state_dict(self._folded(), strict=False)
            del self.branches
        super().finish()


LEARNER = Ssre
