"""Rewriting a frozen network to give the same features with less work."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

from fecam_cli.features.layers import Joined


def _convolutions_before_norms(module: nn.Module, example: Tensor) -> list[tuple[str, str]]:
    """Return the names of each convolution and the BatchNorm that it feeds, by a forward pass."""
    made: list[tuple[Tensor, str]] = []
    pairs: list[tuple[str, str]] = []

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            made.append((output, name))
        else:
            pairs.extend((source, name) for tensor, source in made if tensor is inputs[0])

    hooks = [
        layer.register_forward_hook(partial(watch, name))
        for name, layer in module.named_modules()
        if type(layer) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    ]
    module(example)
    for hook in hooks:
        hook.remove()
    return pairs


@torch.no_grad()
def fold_batch_norms(module: nn.Module, size: int) -> nn.Module:
    """Return the same function, with each BatchNorm merged into the convolution that feeds it."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()):
        return module
    example = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    stand_ins: dict[int, Any] = {}  # `deepcopy` puts these in place of the layers with those ids
    for conv_name, norm_name in dict(_convolutions_before_norms(module.eval(), example)).items():
        conv, norm = module.get_submodule(conv_name), module.get_submodule(norm_name)
        stand_ins[id(conv)] = fuse_conv_bn_eval(conv, norm)  # type: ignore[type-var, arg-type]
        stand_ins[id(norm)] = copy.deepcopy(getattr(norm, "act", nn.Identity()))
    folded = copy.deepcopy(module, stand_ins)
    # Folding is wrong where a convolution's output has a second reader, as in a DenseNet.
    expected = module(example)
    return folded if (folded(example) - expected).norm() <= 1e-3 * expected.norm() else module


class _ClassTokenBlock(nn.Module):
    """A transformer block whose perceptron, two thirds of its work, sees only the first token."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.attend = nn.Sequential(block.norm1, block.attn, block.ls1)
        self.perceive = nn.Sequential(block.norm2, block.mlp, block.ls2)

    def forward(self, tokens: Tensor) -> Tensor:
        first = tokens[:, :1] + self.attend(tokens)[:, :1]
        return first + self.perceive(first)


def drop_unread_tokens(module: nn.Module) -> None:
    """Skip the last block's other tokens, in a ViT whose features are its class token."""
    module = module.network if isinstance(module, Joined) else module
    if type(module) is VisionTransformer and module.global_pool == "token":
        last = module.blocks[-1]
        if type(last) is Block:
            module.blocks[-1] = _ClassTokenBlock(last)


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do the work of `linear`, whose keywords it takes, by a 1×1 convolution that copies no row."""
    column = input.reshape(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    output = nn.functional.conv2d(column, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


class LinearAsConvolution(TorchFunctionMode):
    """A context in which linear layers run as convolutions, which is for a CPU in float32.

    There torch leaves linear layers to MKL, and convolutions to oneDNN, which is faster on AMD.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (_convolve if func is nn.functional.linear else func)(*args, **kwargs or {})
