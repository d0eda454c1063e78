"""The narrow ResNets for images of 32 pixels (He et al., CVPR 2016, section 4.2).

Most work on exemplars uses ResNet-32, and timm does not have it.
"""

from torch import Tensor, nn
from torch.nn import functional as nnf

CIFAR_RESNETS = {f"resnet{depth}": depth for depth in (8, 14, 20, 32, 44, 56, 110)}


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


class _Block(nn.Module):
    """Two convolutions. One that widens also halves the map, and its shortcut adds zeros."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added_channels = outputs - inputs
        self.conv1 = _convolution(inputs, outputs, stride=outputs // inputs)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.added_channels:
            x = nnf.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
        y += x
        return y.relu_()


class CifarResNet(nn.Module):
    """Three stages of 16, 32 and 64 channels, from images to 64 features."""

    STAGES = ("layer1", "layer2", "layer3")

    def __init__(self, depth: int) -> None:
        super().__init__()
        further_blocks = range((depth - 2) // 6 - 1)

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            first = _Block(inputs, outputs)
            return nn.Sequential(first, *(_Block(outputs, outputs) for _ in further_blocks))

        self.conv1, self.bn1 = _convolution(3, 16), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.bn1(self.conv1(images)).relu_()
        return self.layer3(self.layer2(self.layer1(maps))).mean((2, 3))
