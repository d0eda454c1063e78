"""A feature that joins several layers of one forward pass.

Layers are numbered from 1: a transformer's blocks, or a convolutional network's stages. The last
gives the network's own feature, and any other the mean of its output over the image.
"""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fecam_cli.errors import FecamError, UsageError, first_line
from fecam_cli.features.cifar_resnet import CifarResNet

if TYPE_CHECKING:
    from fecam_cli.features.backbone import Backbone

AUTO = (1 / 2, 3 / 4, 1)  # as shares of the depth


def layer_names(network: nn.Module) -> list[str]:
    """Return the names of the modules that are a network's layers, less the stem's."""
    if isinstance(network, CifarResNet):
        return list(network.STAGES)
    listed: Any = getattr(network, "feature_info", [])
    return [each["module"] for each in getattr(listed, "info", listed) if each["reduction"] > 2]


def _mean(output: Tensor, channels_last: bool = False) -> Tensor:
    """Return the mean (N, D) of tokens (N, tokens, D), or of a map (N, D, height, width)."""
    if output.ndim == 3:
        return output.mean(1)
    return output.mean((1, 2) if channels_last else (2, 3))


class Joined(nn.Module):
    """These layers of a network side by side, each at unit length."""

    def __init__(self, network: Any, layers: list[int], depth: int) -> None:
        super().__init__()
        self.network, self.layers, self.depth = network, layers, depth

    def _outputs(self, images: Tensor) -> dict[int, Tensor]:
        """Return the pooled output of each wanted layer by its number, from one forward pass."""
        network, earlier = self.network, [layer for layer in self.layers if layer < self.depth]
        if hasattr(network, "with_hidden_states"):
            last, states = network.with_hidden_states(images)
            return {layer: _mean(states[layer]) for layer in earlier} | {self.depth: last}

        names, found = layer_names(network), {}

        def keep(layer: int, module: nn.Module, inputs: object, output: Tensor) -> None:
            found[layer] = _mean(output, getattr(network, "output_fmt", None) == "NHWC")

        hooks = [
            network.get_submodule(names[layer - 1]).register_forward_hook(partial(keep, layer))
            for layer in earlier
        ]
        try:
            found[self.depth] = network(images)
        finally:
            for hook in hooks:
                hook.remove()
        return found

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._outputs(images)
        return torch.cat([nn.functional.normalize(outputs[k].float()) for k in self.layers], dim=1)


def _depth(network: Any, example: Tensor) -> int:
    """Return the number of a network's layers. `example` is a batch that it takes."""
    if hasattr(network, "with_hidden_states"):
        return len(network.with_hidden_states(example)[1]) - 1
    return len(layer_names(network))


def _layer_numbers(asked: str, depth: int, name: str) -> list[int]:
    """Return the layers that a value of `--layers` means in a network of this depth."""
    if not depth:
        raise UsageError(f"{name} does not name its layers", "leave out --layers")
    if asked == "auto":
        return sorted({math.ceil(share * depth) for share in AUTO})
    layers = sorted({depth if word == "last" else int(word) for word in asked.split(",")})
    if layers[-1] > depth:
        raise UsageError(
            f"--layers is {asked}, but the layers of {name} run from 1 to {depth}",
            "name some of those, or use --layers auto",
        )
    return layers


@torch.no_grad()
def with_layers(backbone: "Backbone", asked: str | None) -> "Backbone":
    """Return a backbone whose feature joins the layers that `--layers` names."""
    if asked in (None, "last"):
        return backbone
    module, network = backbone.module.eval(), backbone.network
    example = torch.zeros(1, 3, network.preprocessing.size, network.preprocessing.size)
    try:
        depth = _depth(module, example)
        layers = _layer_numbers(str(asked), depth, network.describe())
        joined = Joined(module, layers, depth)
        joined(example)
    except FecamError:
        raise
    except Exception as error:  # a layer may give anything, such as a list of branches
        raise FecamError(
            f"cannot read the layers of {network.describe()} ({first_line(error)})",
            "leave out --layers, or change --img-size or the backbone",
        ) from error
    if layers == [depth]:
        return backbone
    return backbone._replace(module=joined, network=replace(network, layers=layers))
