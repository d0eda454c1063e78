"""Running a frozen network as fast as the hardware allows."""

import copy
import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fecam_cli.backbones.architectures import Normalize, feature_width
from fecam_cli.backbones.hardware import Hardware
from fecam_cli.backbones.pretrained import Backbone
from fecam_cli.errors import FecamError

log = logging.getLogger(__name__)

# On a CPU, small batches keep the activations in the cache.
PIXELS_PER_BATCH = {"cpu": 16 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
MAX_BATCH = 1024


def _convolutions_before_norms(module: nn.Module, probe: Tensor) -> list[tuple[str, str]]:
    """Found by watching one forward pass, which works where tracing does not."""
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
    module(probe)
    for hook in hooks:
        hook.remove()
    return pairs


@torch.no_grad()
def fold_batch_norms(module: nn.Module, size: int) -> nn.Module:
    """The same function, with each BatchNorm merged into the convolution that feeds it."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()):
        return module
    probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    folded = copy.deepcopy(module.eval())
    for conv_name, norm_name in dict(_convolutions_before_norms(module, probe)).items():
        conv, norm = module.get_submodule(conv_name), module.get_submodule(norm_name)
        folded.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))  # type: ignore[type-var, arg-type]
        folded.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    # Folding is wrong where a convolution's output has a second reader, as in a DenseNet.
    expected = module(probe)
    return folded if (folded(probe) - expected).norm() <= 1e-3 * expected.norm() else module


class Extractor:
    """From bytes (N, size, size, 3) to float32 features (N, width)."""

    def __init__(self, backbone: Backbone, hardware: Hardware, batch_size: int | None) -> None:
        preprocessing = backbone.network.preprocessing
        size = preprocessing.size
        self.hardware = hardware
        self.width = feature_width(backbone.module, backbone.network.name, size)
        fitting = PIXELS_PER_BATCH[hardware.device.type] // size**2
        self.batch_size = batch_size or min(max(1, fitting), MAX_BATCH)
        self._normalize = Normalize(preprocessing).to(hardware.device)
        module = fold_batch_norms(backbone.module, size).to(hardware.device, hardware.dtype)
        module = module.to(memory_format=torch.channels_last)
        self._network: Callable[[Tensor], Tensor] = (
            torch.compile(module) if hardware.compile else module
        )

    @torch.inference_mode()
    def _run(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        images = self._normalize(self.hardware.receive(torch.from_numpy(pixels)))
        return self._network(images.to(self.hardware.dtype)).float().cpu().numpy()

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        while True:
            try:
                starts = range(0, len(pixels), self.batch_size)
                features = np.concatenate(
                    [self._run(pixels[i:][: self.batch_size]) for i in starts]
                )
                break
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2
                log.warning("out of memory: lowering the batch size to %d", self.batch_size)
        if not np.isfinite(features).all():
            raise FecamError(
                f"the backbone gives features that are not finite on {self.hardware}: "
                "try --no-amp, or other weights"
            )
        return features
