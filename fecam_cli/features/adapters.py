"""Adapters: a low-rank update of each linear and convolutional weight of a frozen network (LoRA).

A weight W becomes W + scale·up·down, reshaped. The updates merge into the weights, so an adapted
network is as fast as the frozen one, and serves wherever that does.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor, nn

from fecam_cli.features.backbone import hash_tensor

RANK = 16
# A step of Adam changes `up` and `down` by this many times the learning rate, relative to the
# values at which their product would be as large as the weight.
PACE = 10.0


def _adaptable(network: nn.Module) -> dict[str, str]:
    """Return the key of the update for each weight that may be adapted, by the weight's name.

    The key is a digest of the weight's values, as a library may rename its layers between versions.
    """
    layers = (m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    weights = {id(layer.weight) for layer in layers}
    return {
        name: hash_tensor(weight).hex()[:16]
        for name, weight in network.named_parameters()
        if id(weight) in weights
    }


def _updated(weight: Tensor, scale: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Return W + scale·up·down, in the shape of W."""
    return weight + (scale * up @ down).view(weight.shape)


class Update(nn.Module):
    """The update of one weight, at first zero. It scales with the weight, so one rate suits all."""

    scale: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.zeros(len(weight), RANK))
        self.down = nn.Parameter(torch.randn(RANK, weight[0].numel()) / PACE)
        self.register_buffer("scale", PACE**2 * (weight.square().mean() / RANK).sqrt())

    def forward(self, weight: Tensor) -> Tensor:
        return _updated(weight, self.scale, self.up, self.down)

    def add_to_output(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Return what a linear layer would have given with this update. It is a forward hook."""
        narrow = inputs[0].reshape(-1, self.down.shape[1]) @ self.down.T
        rows = output.reshape(-1, len(self.up))
        return torch.addmm(rows, narrow, (self.scale * self.up).T).view(output.shape)


def _called_linear_layers(network: nn.Module, example: Tensor) -> tuple[Tensor, set[str]]:
    """Return a network's output, and the names of the plain linear layers that it has called."""
    called: set[str] = set()
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if type(layer) is nn.Linear:
                hook = layer.register_forward_hook(lambda *_, name=name: called.add(name))
                hooks.enter_context(hook)
        return network(example), called


class Adapted(nn.Module):
    """A frozen network with updates to train. `example` is a batch that the network takes.

    A linear layer's update is added to its output, which spares the gradient of the whole weight:
    a third of the work. Any other update is added to the weight.
    """

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        super().__init__()
        # Only weights that reach the output get an update, and a backward pass shows which do.
        output, called = _called_linear_layers(network.eval().requires_grad_(True), example)
        output.sum().backward()
        used = {name for name, weight in network.named_parameters() if weight.grad is not None}
        network.zero_grad()
        self.frozen = network.requires_grad_(False)
        keys = {name: key for name, key in _adaptable(network).items() if name in used}
        self.adapters = nn.ModuleDict(
            {key: Update(network.get_parameter(name)) for name, key in keys.items()}
        )
        self.layer_keys, self.weight_keys = {}, {}
        for name, key in keys.items():
            layer = name.removesuffix(".weight")
            if layer in called:
                self.layer_keys[layer] = key
            else:
                self.weight_keys[name] = key

    def forward(self, images: Tensor) -> Tensor:
        weights = {
            name: self.adapters[key](self.frozen.get_parameter(name))
            for name, key in self.weight_keys.items()
        }
        with ExitStack() as hooks:
            for name, key in self.layer_keys.items():
                update = cast(Update, self.adapters[key])
                hook = self.frozen.get_submodule(name).register_forward_hook(update.add_to_output)
                hooks.enter_context(hook)
            return torch.func.functional_call(self.frozen, weights, (images,))


@torch.no_grad()
def merge(network: nn.Module, updates: Mapping[str, Tensor]) -> bool:
    """Add updates, named KEY.up and so on, to the weights. Return whether each found its weight."""
    if not updates:
        return True
    unmerged = {name.partition(".")[0] for name in updates}
    for name, key in _adaptable(network).items():
        if f"{key}.up" in updates:
            weight = network.get_parameter(name)
            scale, up, down = (updates[f"{key}.{part}"] for part in ("scale", "up", "down"))
            weight.copy_(_updated(weight, scale, up, down))
            unmerged.discard(key)
    return not unmerged
