"""The device that networks run on, and the precision that suits it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from fecam_cli import machine
from fecam_cli.errors import UsageError
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of the network's arithmetic
    compile: bool = False

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"

    def runner(self, module: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        if not self.compile:
            return module
        log.info("Compiling the network: the first batches may take minutes")
        return torch.compile(module)

    def receive(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a tensor to the device. From pinned memory, a GPU copies while it computes."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


def _cpu_has_bfloat16() -> bool:
    with suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def _choose_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda" and gpus:
        name = f"cuda:{machine.local_rank() % gpus}"
    device = torch.device(name)
    missing_gpu = device.type == "cuda" and (device.index or 0) >= gpus
    if missing_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise UsageError(f"torch finds no device '{name}' here: use --device cpu, or leave it out")
    return device


def choose_hardware(settings: Settings) -> Hardware:
    device = _choose_device(settings.device or "auto")
    half, fast = torch.bfloat16, device.type == "cpu" and _cpu_has_bfloat16()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        fast = torch.cuda.get_device_capability() >= (7, 0)
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            half = torch.float16
    amp = fast if settings.amp is None else settings.amp
    return Hardware(device, half if amp else torch.float32, bool(settings.compile))
