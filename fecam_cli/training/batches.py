"""Sources of augmented training batches on the device.

A batch depends only on the seed and its place in the run, so a resumed run sees the same ones.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fecam_cli.data.samples import Pixels
from fecam_cli.features.hardware import Hardware
from fecam_cli.machine import in_threads
from fecam_cli.training.augment import augment

Rows = NDArray[np.int64]

BYTES_AT_ONCE = 16 << 20  # enough images to make up for the launch of each small operation


class Batches(Protocol):
    def __call__(self, steps: Sequence[Rows], start: int, key: list[int]) -> Iterator[Tensor]:
        """Yield the batches for one epoch's `steps[start:]`. `key` seeds their augmentation."""


def resident(images: Pixels, kind: str, size: int, hardware: Hardware) -> Batches:
    """Return a source of bytes (N, size, size, 3), which stay on the device for augmenting."""
    on_device = torch.from_numpy(images).to(hardware.device)

    def batches(steps: Sequence[Rows], start: int, key: list[int]) -> Iterator[Tensor]:
        span = max(1, BYTES_AT_ONCE // (len(steps[0]) * images[0].nbytes))
        for first in range(start - start % span, len(steps), span):
            group = steps[first : first + span]
            chosen = on_device[torch.as_tensor(np.concatenate(group), device=hardware.device)]
            pixels = augment(chosen, kind, size, np.random.default_rng([*key, first]))
            yield from pixels.split([len(rows) for rows in group])[max(0, start - first) :]

    return batches


def streamed(
    load: Callable[[int, np.random.Generator], Pixels], workers: int, hardware: Hardware
) -> Batches:
    """Return such a source for large images, which threads decode and augment one by one."""

    def batches(steps: Sequence[Rows], start: int, key: list[int]) -> Iterator[Tensor]:
        images = in_threads(
            lambda row: load(row, np.random.default_rng([*key, row])),
            (row for rows in steps[start:] for row in rows.tolist()),
            workers,
            ahead=2 * len(steps[0]),
        )
        for rows in steps[start:]:
            yield hardware.receive(torch.from_numpy(np.stack(list(islice(images, len(rows))))))

    return batches
