"""The device that networks run on, the precision that suits it, and the way to and from it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from fecam_cli import gpus, machine
from fecam_cli.classifier.float32 import whole_float32
from fecam_cli.errors import UsageError
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of the network's arithmetic
    compile: bool = False

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def memory_format(self) -> torch.memory_format:
        """Channels last, except on MPS, whose BatchNorm gets that wrong before torch 2.14."""
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"

    def place(self, module: Module) -> Module:
        """Move a module to the device, in the memory format that suits it."""
        return module.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        """Return the context in which a network with float32 weights runs at this precision."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def runner(self, module: torch.nn.Module) -> Callable[[Any], Tensor]:
        """Return the module, compiled if `--compile` asks for that."""
        if not self.compile:
            return module
        log.info("Compiling the network: the first batches may take minutes")
        return torch.compile(module)

    def exact(self) -> AbstractContextManager[None]:
        """Return the context in which work in float32 keeps all its bits, and takes no TF32."""
        return whole_float32(self.device.type) if self.dtype == torch.float32 else nullcontext()

    @cached_property
    def _copies(self) -> Any:
        return torch.cuda.Stream(self.device)

    def receive(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device. A GPU copies on a stream of its own, while it computes."""
        if not (self.is_cuda and tensor.is_cpu):
            return tensor.to(self.device)
        with torch.cuda.stream(self._copies):
            moved = tensor.pin_memory().to(self.device, non_blocking=True)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self._copies)
        moved.record_stream(computing)
        return moved

    def send(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Begin to move a tensor from the device. Return a wait for it, and for no later work."""
        if not self.is_cuda:
            return tensor.cpu().numpy
        moved = tensor.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(self.device).record_event()

        def wait() -> NDArray[Any]:
            arrival.synchronize()
            return moved.numpy()

        return wait


def _choose_device(name: str) -> torch.device:
    """Return the device that `--device` names; for auto, a GPU if there is one."""
    gpu = None if name in ("cpu", "mps") else gpus.choose(name, machine.local_rank())
    if gpu:
        return torch.device(gpu)
    has_mps = name != "cpu" and torch.backends.mps.is_available()
    if name == "mps" and not has_mps:
        raise UsageError("torch finds no device 'mps' here", "use --device cpu, or leave it out")
    return torch.device("mps" if has_mps else "cpu")


def choose_hardware(settings: Settings, precision: str | None = None) -> Hardware:
    """Return the device and precision for these settings. Begun work brings its `precision`."""
    device = _choose_device(settings.device or "auto")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    half, fast_types = _half_precision(device)
    use_half = bool(fast_types) if settings.amp is None else settings.amp
    dtype = half if use_half else torch.float32
    if precision and getattr(torch, precision) != dtype:
        dtype = getattr(torch, precision)
        if dtype not in (torch.float32, *fast_types):
            log.warning("the work was begun in %s, which is slow on %s", precision, device)
    return Hardware(device, dtype, bool(settings.compile))


def _half_precision(device: torch.device) -> tuple[torch.dtype, list[torch.dtype]]:
    """Return the 16-bit type that suits a device, and those that it has fast hardware for."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        half = torch.bfloat16 if has_bfloat16 else torch.float16
        has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
        return half, [half, torch.float16] if has_tensor_cores else []
    is_fast = device.type == "cpu" and machine.cpu_has("avx512_bf16", "amx_bf16")
    return torch.bfloat16, [torch.bfloat16] if is_fast else []
