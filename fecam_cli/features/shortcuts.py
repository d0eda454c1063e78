"""Rewriting a frozen network to give the same features with less work."""

import copy
from functools import partial

import torch
from timm.layers import BatchNormAct2d
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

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
    folded = copy.deepcopy(module.eval())
    for conv_name, norm_name in dict(_convolutions_before_norms(module, example)).items():
        conv, norm = module.get_submodule(conv_name), module.get_submodule(norm_name)
        folded.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
        folded.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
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
