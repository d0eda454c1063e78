"""Which CUDA device to use, if torch can use any."""

import logging
import os
import re
from pathlib import Path

from fecam_cli.errors import UsageError

log = logging.getLogger(__name__)

# NVIDIA's on Linux and under WSL2, and AMD's ROCm.
DRIVERS = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/dev/kfd")


def is_present() -> bool:
    """Return whether torch is likely to find a CUDA device, without loading torch."""
    windows = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/nvcuda.dll")
    has_driver = any(Path(sign).exists() for sign in (*DRIVERS, windows))
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Return whether a build of torch for these `architectures` runs on a GPU."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    if not built:  # a build for AMD's GPUs has other names
        return True
    for kind, major, minor in built:
        # A binary (sm) runs only within its major version. PTX (compute) runs on any later GPU.
        suits_major = kind == "compute" or int(major) == capability[0]
        if suits_major and (int(major), int(minor)) <= capability:
            return True
    return False


def choose(device: str, local_rank: int = 0) -> str | None:
    """Return the GPU that "cuda", "cuda:N" or "auto" means for this process, as "cuda:N".

    If that GPU is missing or cannot be used, "auto" gives None and the others raise.
    """
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    _, _, number = device.partition(":")
    index = int(number) if number else local_rank % max(1, count)
    if index >= count:
        if device == "auto":
            return None
        raise UsageError(
            f"torch finds no device '{device}' here", "use --device cpu, or leave it out"
        )
    major, minor = torch.cuda.get_device_capability(index)
    built = torch.cuda.get_arch_list()
    if _has_kernels((major, minor), built):
        return f"cuda:{index}"
    cause = (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}), only for {', '.join(built)}"
    )
    remedy = "install a build that has, such as the one for CUDA 12.6 for a V100 or P100"
    if count > 1:
        remedy += ", or name another GPU with --device"
    if device != "auto":
        raise UsageError(cause, f"{remedy}, or use --device cpu")
    log.warning("running on the CPU, as %s: %s", cause, remedy)
    return None
