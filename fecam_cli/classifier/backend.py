"""Where the mathematics runs: on NumPy arrays, or on torch tensors on a GPU.

The formulas use only what the two libraries share, and take stacks of classes. A GPU gets many
classes at once. A CPU gives each thread one class and a single-threaded BLAS, which is faster
on matrices of this size, and gives the same bits whatever the number of threads.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from fecam_cli import gpus, interrupts, machine
from fecam_cli.classifier.float32 import whole_float32

Array = Any  # a NumPy array or a torch tensor
Floats = NDArray[np.floating[Any]]
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

FLOPS_PER_CPU_TO_REPAY_A_GPU = 1e12  # some ten seconds; loading torch and CUDA takes five
GPU_BYTES_PER_GROUP = 256 << 20  # of one float64 stack of matrices; a step needs about eight
CPU_BYTES_IN_FLIGHT = 64 << 20  # likewise, of one matrix for each thread


def namespace(array: Array) -> Any:
    """Return the library that `array` belongs to: NumPy or torch."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def like(values: NDArray[Any], other: Array) -> Array:
    """Return `values` in the library and on the device of `other`."""
    if isinstance(other, np.ndarray):
        return values
    return namespace(other).as_tensor(values, device=other.device)


def stacked(arrays: list[Floats]) -> Floats:
    """Stack arrays as `np.stack` does, but make no copy of the single class that a CPU takes."""
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def padded(arrays: Sequence[Floats]) -> Floats:
    """Stack arrays of unequal length, filled with zeros to the greatest length, or to 1."""
    stack = np.zeros((len(arrays), max(1, *map(len, arrays)), *arrays[0].shape[1:]))
    for target, array in zip(stack, arrays, strict=True):
        target[: len(array)] = array
    return stack


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`. The last list may be shorter."""
    stream = iter(items)
    while group := list(islice(stream, size)):
        yield group


@cache
def _blas() -> ThreadpoolController:
    """Return the controller of BLAS's threads. It is cached, as finding the libraries is slow."""
    return ThreadpoolController()


# One for each block that is open, on any thread. The first holds the original limits.
_limits: list[Any] = []
_limits_lock = threading.Lock()


@contextmanager
def _blas_threads(count: int) -> Iterator[None]:
    """Limit the BLAS of the whole process, until the last of any overlapping blocks ends."""
    with _limits_lock:
        _limits.append(_blas().limit(limits=count))
    try:
        yield
    finally:
        with _limits_lock:
            _limits.pop().restore_original_limits()


@dataclass(frozen=True)
class Backend:
    """The place where arrays are computed on: NumPy, or one torch device."""

    device: str | None = None  # a torch device, or none for NumPy

    def put(self, values: NDArray[Any]) -> Array:
        """Return a NumPy array as an array of this backend."""
        if self.device is None:
            return values
        import torch

        return torch.tensor(values, device=self.device)

    def get(self, array: Array) -> NDArray[Any]:
        """Return an array of this backend as a NumPy array."""
        return array if self.device is None else array.cpu().numpy()

    def group_size(self, feature_dim: int) -> int:
        """Return how many classes to stack into one array."""
        if self.device is None:
            return 1
        return max(1, GPU_BYTES_PER_GROUP // (8 * feature_dim**2))

    def map(
        self, function: Callable[[Item], Outcome], items: Iterable[Item], feature_dim: int
    ) -> Iterator[Outcome]:
        """Yield `function` of each item, in order. A CPU uses as many threads as memory allows."""
        matrices_that_fit = max(2, CPU_BYTES_IN_FLIGHT // (8 * feature_dim**2))
        threads = machine.threads()
        workers = 0 if self.device or threads == 1 else min(threads, matrices_that_fit)
        with (
            _blas_threads(threads // max(1, workers)),
            whole_float32(self.device) if self.device else nullcontext(),
        ):
            for outcome in machine.in_threads(function, items, workers):
                interrupts.check()
                yield outcome


NUMPY = Backend()


def fitting_backend(device: str | None, rows: int, classes: int, feature_dim: int) -> Backend:
    """Return the backend on which to fit this many rows and classes."""
    float64_flops = rows * feature_dim**2 + classes * feature_dim**3
    return _choose_backend(device, 2 * float64_flops)


def scoring_backend(device: str | None, rows: int, classes: int, feature_dim: int) -> Backend:
    """Return the backend on which to score this many rows against these classes."""
    return _choose_backend(device, rows * classes * feature_dim**2)


def _choose_backend(device: str | None, flops: float) -> Backend:
    """Return the backend for `--device`. By default, a GPU must repay the loading of torch."""
    asked = device is not None and device.startswith("cuda")
    worthwhile = (
        device in (None, "auto")
        and flops > FLOPS_PER_CPU_TO_REPAY_A_GPU * machine.threads()
        and gpus.is_present()
    )
    if not (asked or worthwhile):  # Apple's MPS has no float64
        return NUMPY
    name = gpus.choose(device or "auto")
    return Backend(name) if name else NUMPY
