"""`podnet`: Douillard et al., "Pooled Outputs Distillation for Small-Tasks" (ECCV 2020).

    loss = NCA + √(classes / new ones) · (map_weight · POD + feature_weight · (1 − cos(z, z_old)))

A class has several proxies, and its logit is their softmax-weighted cosine to the feature z. POD
squares each stage's map, sums it by row and by column, and takes the distance to the old network's
at unit length. Old proxies are frozen. A short phase on equally many images of each class follows.

NCA is PyCIL's, −s_y + log(exp(max s) + Σ_{j≠y} exp(s_j)), in which the paper's margin cancels.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.errors import UsageError
from fecam_cli.features.layers import layer_names
from fecam_cli.training.learner import Learner, Phase
from fecam_cli.training.networks import Classifier
from fecam_cli.training.trainer import Batch


class ProxyHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.proxies = nn.ParameterList()  # (classes, proxies, D) for each task
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        proxies = nnf.normalize(torch.cat(list(self.proxies)), dim=2)
        cosines = torch.einsum("nd,cpd->ncp", nnf.normalize(features), proxies)
        return self.scale * (cosines.softmax(dim=2) * cosines).sum(dim=2)


def nca(logits: Tensor, labels: Tensor) -> Tensor:
    rivals = logits.scatter(1, labels[:, None], logits.amax(dim=1, keepdim=True))
    return (rivals.logsumexp(dim=1) - logits.gather(1, labels[:, None])[:, 0]).mean()


def pooled_outputs(network: Classifier, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the features, and each stage's squared map as its sums by row and by column."""
    backbone, pooled = network.backbone, []

    def keep(stage: nn.Module, inputs: object, output: Tensor) -> None:
        if getattr(backbone, "output_fmt", None) == "NHWC":
            output = output.movedim(3, 1)
        squares = output.float().square()  # a transformer's tokens are summed in the same way
        sums = torch.cat([squares.sum(dim=-1).flatten(1), squares.sum(dim=-2).flatten(1)], dim=1)
        pooled.append(nnf.normalize(sums))

    stages = map(backbone.get_submodule, layer_names(backbone))
    hooks = [stage.register_forward_hook(keep) for stage in stages]
    features = network.features(images)
    for hook in hooks:
        hook.remove()
    return features, pooled


class Podnet(Learner):
    epochs = 160
    weight_decay = 5e-4
    milestones = None
    proxies = 10
    map_weight = 5.0
    feature_weight = 1.0
    balanced_epochs = 20
    balanced_lr = 0.005
    FIRST_TASK = "own"
    KEEPS_EXEMPLARS = True

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        if not layer_names(backbone):
            raise UsageError("podnet needs a backbone that names its stages", "choose a ResNet")
        super().build(backbone, feature_dim)
        self.network.head = ProxyHead()

    def grow(self) -> None:
        shape = self.task.classes - self.task.old, self.proxies, self.feature_dim
        proxies = torch.empty(shape).uniform_(-1, 1) / self.feature_dim**0.5
        self.network.head.proxies.append(nn.Parameter(proxies))

    def phases(self) -> Iterator[Phase]:
        task, network = self.task, self.network
        learns = [network.backbone, network.head.proxies[-1], network.head.scale]
        yield Phase(learns=learns)
        if task.number:
            rows = task.herded(network, task.memory // task.old)
            yield Phase(learns=learns, rows=rows, epochs=self.balanced_epochs, lr=self.balanced_lr)

    def loss(self, batch: Batch) -> Tensor:
        task = self.task
        if not task.number:
            return nca(self.network(batch.images), batch.labels)
        features, maps = pooled_outputs(self.network, batch.images)
        old_features, old_maps = pooled_outputs(self.previous, batch.images)
        gaps = [(new - old).norm(dim=1) for new, old in zip(maps, old_maps, strict=True)]
        turn = 1 - nnf.cosine_similarity(features, old_features).mean()
        kept = self.map_weight * torch.stack(gaps).mean() + self.feature_weight * turn
        weight = math.sqrt(task.classes / (task.classes - task.old))
        return nca(self.network.logits(features), batch.labels) + weight * kept


LEARNER = Podnet
