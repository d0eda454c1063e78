"""Which CUDA device to use, if torch can use any."""

import logging
import os
import re
from pathlib import Path

from fecam_cli.errors import UsageError

log = logging.getLogger(__name__)


def is_present() -> bool:
    """Whether torch is likely to find a CUDA device, as far as is known without loading it."""
    return Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """Whether a build runs on a GPU: its binaries within their major version, and PTX above it."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not built or any(  # a build for AMD's GPUs has other names
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def choose(device: str, local_rank: int = 0) -> str | None:
    """The GPU that "cuda" or "cuda:N" names. For "auto", this process's, if it works."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = int(device.partition(":")[2] or local_rank % max(1, count))
    if index >= count:
        if device == "auto":
            return None
        raise UsageError(
            f"torch finds no device '{device}' here: use --device cpu, or leave it out"
        )
    major, minor = torch.cuda.get_device_capability(index)
    if _has_kernels((major, minor), built := torch.cuda.get_arch_list()):
        return f"cuda:{index}"
    fault = (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}), only for {', '.join(built)}: install a build that has, "
        "such as the one for CUDA 12.6 for a V100 or P100"
        + ", or name another GPU with --device"
        * (count > 1)
    )
    if device != "auto":
        raise UsageError(f"{fault}, or use --device cpu")
    log.warning("running on the CPU, as %s", fault)
    return None
