"""torchvision's MobileNets and EfficientNets, under the names that timm gives their layers.

The two libraries have the same layers in the same order, so the n-th of one is the n-th of the
other.
"""

import re
from collections.abc import Mapping

from torch import Tensor, nn

# The architectures that compute the same in both, with the epsilon of torchvision's BatchNorm.
# timm's `tf_` variants have the same tensors too, but pad them differently.
EPSILONS = {
    "mobilenetv2_100": 1e-5,
    "mobilenetv3_small_100": 1e-3,
    "mobilenetv3_large_100": 1e-3,
    **{f"efficientnet_b{size}": 1e-5 for size in range(5)},
}
_FIRST_TENSOR = "features.0.0.weight"


def _their_layers(state: Mapping[str, Tensor], prefix: str) -> list[str]:
    """Return the layers of the torchvision network under a prefix, from its input to its head."""
    keys = (key.removeprefix(prefix) for key in state if key.startswith(f"{prefix}features."))
    layers = {key.rpartition(".")[0] for key in keys}
    return sorted(layers, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(4), name))


def _rename_under(prefix: str, state: dict[str, Tensor], module: nn.Module, epsilon: float) -> None:
    """Rename the tensors of the network under a prefix, if it has as many layers as `module`."""
    kinds = nn.Conv2d | nn.BatchNorm2d
    ours = {name: layer for name, layer in module.named_modules() if isinstance(layer, kinds)}
    theirs = _their_layers(state, prefix)
    if next(reversed(ours)) == "conv_head":  # MobileNetV3's last layer before the scores
        theirs.append("classifier.0")
    if len(theirs) != len(ours):
        return
    for old, (new, layer) in zip(theirs, ours.items(), strict=True):
        for key in [key for key in state if key.startswith(f"{prefix}{old}.")]:
            tensor, kind = state.pop(key), key.rpartition(".")[2]
            if tensor.ndim == 2:  # a linear layer there is a 1x1 convolution here
                tensor = tensor[:, :, None, None]
            if kind == "running_var" and isinstance(layer, nn.BatchNorm2d):
                tensor = tensor.float() + (epsilon - layer.eps)  # only their sum is ever used
            state[f"{prefix}{new}.{kind}"] = tensor


def with_timms_names(
    state: Mapping[str, Tensor], module: nn.Module, architecture: str
) -> Mapping[str, Tensor]:
    """Return a checkpoint's tensors, with any torchvision network renamed for timm's `module`."""
    if architecture not in EPSILONS:
        return state
    renamed = dict(state)
    for key in state:
        if key.endswith(_FIRST_TENSOR):
            _rename_under(key.removesuffix(_FIRST_TENSOR), renamed, module, EPSILONS[architecture])
    return renamed
