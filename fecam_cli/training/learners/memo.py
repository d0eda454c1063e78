"""`memo`: Zhou et al., "A Model or 603 Exemplars" (ICLR 2023).

It is `der`, but each task copies only the backbone's last stage. The stages before it are shared,
and go on learning.
"""

import copy

import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from fecam_cli.errors import UsageError
from fecam_cli.features.cifar_resnet import CifarResNet
from fecam_cli.features.layers import layer_names
from fecam_cli.training.learners.der import Der, Expanding


class ExpandingLastStage(Expanding):
    def __init__(self, newest: nn.Module) -> None:
        if not isinstance(newest, ResNet | CifarResNet):  # whose features are that stage's mean
            raise UsageError("memo needs a ResNet as its backbone", "choose one with --backbone")
        super().__init__(newest)

    @property
    def _last_stage(self) -> nn.Module:
        return self.newest.get_submodule(layer_names(self.newest)[-1])

    def expand(self) -> None:
        self.frozen.append(copy.deepcopy(self._last_stage))

    def forward(self, images: Tensor) -> Tensor:
        shared: list[Tensor] = []
        with self._last_stage.register_forward_pre_hook(lambda _, inputs: shared.extend(inputs)):
            features = self.newest(images)
        return torch.cat([*(stage(*shared).mean((2, 3)) for stage in self.frozen), features], dim=1)


class Memo(Der):
    EXPANDING = ExpandingLastStage


LEARNER = Memo
