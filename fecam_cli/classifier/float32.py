"""Keeping float32 whole in torch, which may cut it to TF32 or bfloat16 inside a product.

torch's switches for that belong to the whole process, and so to the program that calls fecam.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

WHOLE = "ieee"

_lock = threading.Lock()
_open_blocks: list[str] = []  # the device of each, on any thread
_changed: list[tuple[Any, str]] = []  # each switch that they have changed, with its earlier value


def _make_whole(device: str) -> None:
    """Turn off every switch that cuts float32 on this device, and note its value."""
    import torch

    backends: Any = torch.backends
    if device.startswith("cuda"):
        switches = [backends.cudnn, backends.cudnn.conv, backends.cuda.matmul]
    else:
        switches = [backends.mkldnn.conv, backends.mkldnn.matmul]
    if all(switch.fp32_precision in (WHOLE, "none") for switch in switches):
        return
    # A switch that was never set shows its parent's value, and setting it would end that for good.
    # So parents go first: a switch that then still differs has a value of its own to give back.
    for switch in (backends, *switches):
        if switch.fp32_precision != WHOLE:
            _changed.append((switch, switch.fp32_precision))
            switch.fp32_precision = WHOLE


@contextmanager
def whole_float32(device: str) -> Iterator[None]:
    """Run a torch device's products and convolutions in full float32.

    The caller's switches come back when the last of any overlapping blocks ends.
    """
    with _lock:
        _make_whole(device)
        _open_blocks.append(device)
    try:
        yield
    finally:
        with _lock:
            _open_blocks.remove(device)
            while _changed and not _open_blocks:
                switch, value = _changed.pop()
                switch.fp32_precision = value


@contextmanager
def old_switch_readable() -> Iterator[None]:
    """Make `cudnn.allow_tf32` readable in the block, for torch's exporter, which reads it.

    It raises an error wherever a program has set the newer switches to contradict it.
    """
    import torch

    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restoring:
        for value in ("tf32", WHOLE):  # one of them agrees with it
            with suppress(RuntimeError):
                bool(cudnn.allow_tf32)
                break
            for switch in (cudnn.conv, cudnn.rnn):
                restoring.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = value
        yield
