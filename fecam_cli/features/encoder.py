"""Running a frozen network as fast as the hardware allows."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from fecam_cli.data.images import is_only_enlarged
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import FecamError, is_out_of_memory
from fecam_cli.features.architectures import Normalize, measure_feature_dim
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.embedding import Encodes, Pending
from fecam_cli.features.enlarging import Enlarge
from fecam_cli.features.hardware import Hardware, choose_hardware
from fecam_cli.features.shortcuts import LinearAsConvolution, drop_unread_tokens, fold_batch_norms
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features

log = logging.getLogger(__name__)

# On a CPU, small batches keep the activations in the cache.
PIXELS_PER_BATCH = {"cpu": 16 * 224**2, "mps": 64 * 224**2, "cuda": 256 * 224**2}
MAX_BATCH = 1024
ENLARGING = ("cuda",)  # the devices that do it sooner than Pillow; MPS has no float64


class Encoder(Encodes):
    """A network in torch."""

    def __init__(
        self, backbone: Backbone, settings: Settings, precision: str | None = None
    ) -> None:
        preprocessing = backbone.network.preprocessing
        size = preprocessing.size
        self.hardware = hardware = choose_hardware(backbone.needs.over(settings), precision)
        self.network = replace(backbone.network, precision=hardware.precision)
        backbone.module.eval()
        self.feature_dim = backbone.feature_dim or measure_feature_dim(
            backbone.module, backbone.network.name, size
        )
        fitting = PIXELS_PER_BATCH[hardware.device.type] // size**2
        self.batch_size = settings.batch_size or min(max(1, fitting), MAX_BATCH)
        self._lock = threading.Lock()  # reading a network's layers puts hooks on it
        self._enlargers: dict[int, Enlarge] = {}
        self._normalize = Normalize(preprocessing).to(hardware.device)
        drop_unread_tokens(backbone.module)
        module = fold_batch_norms(backbone.module, size).to(hardware.device, hardware.dtype)
        self._module = hardware.runner(module.to(memory_format=hardware.memory_format))
        is_plain_cpu = hardware == Hardware(torch.device("cpu"), torch.float32, compile=False)
        self._kernels = LinearAsConvolution() if is_plain_cpu else nullcontext()

    def __str__(self) -> str:
        return str(self.hardware)

    def enlarges(self, side: int) -> bool:
        how = self.network.preprocessing
        if self.hardware.device.type not in ENLARGING or not is_only_enlarged(side, how):
            return False
        self._enlargers[side] = Enlarge(side, how).to(self.hardware.device)
        return self._enlargers[side].agrees()

    @torch.inference_mode()
    def _launch(self, pixels: Pixels) -> tuple[Callable[[], Features], Callable[[], Pixels] | None]:
        """Start on one batch. Return waits for its features, and for any enlarged pixels."""
        hardware, enlarged = self.hardware, None
        inputs = hardware.receive(torch.from_numpy(pixels))
        enlarge = self._enlargers.get(pixels.shape[1])
        if enlarge:
            inputs = enlarge(inputs)
            enlarged = hardware.send(inputs)
        images = self._normalize(inputs).to(hardware.dtype)
        with self._lock, hardware.exact(), self._kernels:
            return hardware.send(self._module(images).float()), enlarged

    def begin(self, pixels: Pixels) -> Pending:
        while True:
            try:
                starts = range(0, len(pixels), self.batch_size)
                launched = [self._launch(pixels[i:][: self.batch_size]) for i in starts]
                break
            except RuntimeError as error:  # MPS has no class of its own for it
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size //= 2
                log.warning("out of memory: going on with %d images at a time", self.batch_size)

        def finish() -> tuple[Features, Pixels | None]:
            features = np.concatenate([wait() for wait, _ in launched])
            if not np.isfinite(features).all():
                raise FecamError(
                    f"the network gives numbers that are not finite on {self}",
                    "try --no-amp, or other weights",
                )
            enlarged = [wait() for _, wait in launched if wait]
            return features, np.concatenate(enlarged) if enlarged else None

        return finish
