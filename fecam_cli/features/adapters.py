"""Adapters: a low-rank update of each linear and convolutional weight of a frozen network (LoRA).

A weight W becomes W + scale·up·down, reshaped. The updates merge into the weights, so an adapted
network is as fast as the frozen one, and serves wherever that does.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

RANK = 16
# A step of Adam changes `up` and `down` by this many times the learning rate, relative to the
# values at which their product would be as large as the weight.
PACE = 10.0


def _adaptable(network: nn.Module) -> dict[str, str]:
    """The name of each weight that may be adapted, and the key of its update.

    The key is a digest of the weight's values, as a library may rename its layers between versions.
    """
    layers = (m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    weights = {id(layer.weight) for layer in layers}
    return {
        name: hashlib.sha256(weight.detach().cpu().float().reshape(-1).numpy().data).hexdigest()[
            :16
        ]
        for name, weight in network.named_parameters()
        if id(weight) in weights
    }


def _updated(weight: Tensor, scale: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return weight + (scale * up @ down).view(weight.shape)


class Update(nn.Module):
    """Starts at zero. Its scale follows the weight's, so one learning rate suits any network."""

    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(len(weight), RANK))
        self.down = nn.Parameter(torch.randn(RANK, weight[0].numel()) / PACE)
        self.register_buffer("scale", PACE**2 * (weight.square().mean() / RANK).sqrt())

    def forward(self, weight: Tensor) -> Tensor:
        return _updated(weight, self.scale, self.up, self.down)


class Adapted(nn.Module):
    """A frozen network with updates to train. `probe` is a batch that the network takes."""

    def __init__(self, network: nn.Module, probe: Tensor) -> None:
        super().__init__()
        network.eval().requires_grad_(True)(probe).sum().backward()
        used = {name for name, weight in network.named_parameters() if weight.grad is not None}
        network.zero_grad()
        self.frozen = network.requires_grad_(False)
        self.keys = {name: key for name, key in _adaptable(network).items() if name in used}
        self.adapters = nn.ModuleDict(
            {key: Update(network.get_parameter(name)) for name, key in self.keys.items()}
        )

    def forward(self, images: Tensor) -> Tensor:
        weights = {
            name: self.adapters[key](self.frozen.get_parameter(name))
            for name, key in self.keys.items()
        }
        return torch.func.functional_call(self.frozen, weights, (images,))


@torch.no_grad()
def merge(network: nn.Module, updates: Mapping[str, Tensor]) -> bool:
    """Add updates, named KEY.up and so on, to the weights. Returns whether each found its own."""
    left = {name.partition(".")[0] for name in updates}
    for name, key in _adaptable(network).items() if updates else ():
        if f"{key}.up" in updates:
            weight, parts = network.get_parameter(name), ("scale", "up", "down")
            weight.copy_(_updated(weight, *(updates[f"{key}.{part}"] for part in parts)))
            left.discard(key)
    return not left
