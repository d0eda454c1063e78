"""Running a frozen network as fast as the hardware allows."""

import logging
import threading
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fecam_cli.errors import FecamError
from fecam_cli.features.architectures import Normalize, measure_feature_dim
from fecam_cli.features.backbones.base import Backbone
from fecam_cli.features.hardware import choose_hardware
from fecam_cli.features.shortcuts import drop_unread_tokens, fold_batch_norms
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

# On a CPU, small batches keep the activations in the cache.
PIXELS_PER_BATCH = {"cpu": 16 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
MAX_BATCH = 1024


class Encoder:
    """From bytes (N, size, size, 3) to float32 features (N, D)."""

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        preprocessing = backbone.network.preprocessing
        size = preprocessing.size
        self.hardware = hardware = choose_hardware(backbone.needs.over(settings))
        self.network = replace(backbone.network, precision=hardware.precision)
        self.feature_dim = measure_feature_dim(backbone.module, backbone.network.name, size)
        fitting = PIXELS_PER_BATCH[hardware.device.type] // size**2
        self.batch_size = settings.batch_size or min(max(1, fitting), MAX_BATCH)
        self._turn = threading.Lock()  # reading a network's layers puts hooks on it
        self._normalize = Normalize(preprocessing).to(hardware.device)
        drop_unread_tokens(backbone.module)
        module = fold_batch_norms(backbone.module, size).to(hardware.device, hardware.dtype)
        self._module = hardware.runner(module.to(memory_format=torch.channels_last))

    @torch.inference_mode()
    def _run(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        images = self._normalize(self.hardware.receive(torch.from_numpy(pixels)))
        with self._turn:
            return self._module(images.to(self.hardware.dtype)).float().cpu().numpy()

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
