"""A backbone under a head, and the two kinds of head."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as nnf

HEAD_SCALE = 20.0  # of a head that starts from the class means


class Classifier(nn.Module):
    """From normalized images to logits. The head computes in float32 at any precision."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone: Any = backbone  # a learner may put any module in either place
        self.head: Any = head

    def features(self, images: Tensor) -> Tensor:
        return self.backbone(images).float()

    def logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.features(images))


def stored_name(name: str) -> str:
    """Return a checkpoint's name for a tensor of a `Classifier`. The head's have no prefix."""
    return name.removeprefix("head.")


class CosineHead(nn.Module):
    """One learned scale times the cosine to each class's direction."""

    def __init__(self, feature_dim: int, classes: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(
            torch.empty(classes, feature_dim).uniform_(-1, 1) / feature_dim**0.5
        )
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * nnf.normalize(features) @ nnf.normalize(self.directions).T

    @torch.no_grad()
    def start_from(self, means: NDArray[Any], feature_length: float) -> None:
        """Make the head classify from the first step: a random one would wreck good features."""
        self.directions.copy_(nnf.normalize(torch.from_numpy(means)))
        self.scale.fill_(HEAD_SCALE)

    @torch.no_grad()
    def imitate(self, other: "Head", feature_length: float) -> None:
        """Give nearly the logits of another head, for features of about that length."""
        if isinstance(other, CosineHead):
            self.load_state_dict(other.state_dict())
        else:
            self.directions.copy_(other.weight)
            self.scale.fill_(float(other.weight.norm(dim=1).mean()) * feature_length)

    @torch.no_grad()
    def widened(self, classes: int) -> "CosineHead":
        """Return a head for more classes, whose first directions are these."""
        wider = CosineHead(self.directions.shape[1], classes)
        wider.directions[: len(self.directions)] = self.directions
        wider.scale.copy_(self.scale)
        return wider


class LinearHead(nn.Module):
    """A weight vector and a bias for each class."""

    def __init__(self, feature_dim: int, classes: int) -> None:
        super().__init__()
        weight = torch.empty(classes, feature_dim).uniform_(-1, 1) * (3 / feature_dim) ** 0.5
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return nnf.linear(features, self.weight, self.bias)

    @torch.no_grad()
    def start_from(self, means: NDArray[Any], feature_length: float) -> None:
        """Make the head classify from the first step, as `CosineHead.start_from` does."""
        self.weight.copy_(HEAD_SCALE / feature_length * nnf.normalize(torch.from_numpy(means)))

    @torch.no_grad()
    def imitate(self, other: "Head", feature_length: float) -> None:
        """Give the answers of another head, and its logits for features of that length."""
        if isinstance(other, LinearHead):
            self.weight.copy_(other.weight)
            self.bias.copy_(other.bias)
        else:
            self.weight.copy_(other.scale / feature_length * nnf.normalize(other.directions))
            self.bias.zero_()

    @torch.no_grad()
    def widened(self, classes: int, feature_dim: int | None = None) -> "LinearHead":
        """Return a head for more classes or more features, whose first weights are these."""
        rows, columns = self.weight.shape
        wider = LinearHead(feature_dim or columns, classes)
        wider.weight[:rows, :columns] = self.weight
        wider.bias[:rows] = self.bias
        return wider

    @torch.no_grad()
    def align(self, old: int) -> None:
        """Scale the weights after the first `old` classes, so that both have one mean length."""
        lengths = self.weight.norm(dim=1)
        self.weight[old:] *= lengths[:old].mean() / lengths[old:].mean()


Head = CosineHead | LinearHead
HEADS: dict[str, type[Head]] = {"cosine": CosineHead, "linear": LinearHead}
