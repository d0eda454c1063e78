"""The probe: one fixed image, by whose features a network is recognized.

Stored runs hold probes, so neither the image nor the summary of its features may ever change. Both
use whole numbers from SHAKE-256, which no version of NumPy or Pillow can alter.
"""

import hashlib

import numpy as np

from fecam_cli.data.samples import Pixels
from fecam_cli.store.features import Features

PATCHES = 96
SUMMARY_LENGTH = 48


def _random_bytes(purpose: str, count: int) -> Pixels:
    return np.frombuffer(hashlib.shake_256(purpose.encode()).digest(count), np.uint8)


def probe_image(size: int) -> Pixels:
    """Return the probe image as a batch of one, (1, size, size, 3).

    It is a heap of ever smaller coloured patches under a slope of light and some grain. So it has
    edges at all scales as a photo does, and drives a network as one would.
    """
    image = np.full((size, size, 3), 96, np.int32)
    patches = _random_bytes("patches", 7 * PATCHES).reshape(PATCHES, 7).tolist()
    for index, (top, left, height, width, gray, red, blue) in enumerate(patches):
        longest = 4 * size // (index + 6)
        rows = slice(top * size // 320, top * size // 320 + 1 + longest * (256 + height) // 512)
        columns = slice(left * size // 320, left * size // 320 + 1 + longest * (256 + width) // 512)
        image[rows, columns] = [gray // 2 + red // 4, gray // 2 + 32, gray // 2 + blue // 4]
    light = 48 * np.arange(size, dtype=np.int32)[:, None, None] // size
    grain = _random_bytes("grain", size * size).reshape(size, size, 1) // 16
    return (image + light + grain).astype(np.uint8)[None]


def summarize(features: Features) -> list[float]:
    """Return a few sums of the probe's features (1, D) under fixed random signs.

    This is a count sketch: it keeps relative distances, and is small enough for every header.
    """
    values = features.reshape(-1).astype(np.float64)
    signs = np.where(_random_bytes("signs", len(values)) < 128, 1.0, -1.0)
    sums = np.bincount(np.arange(len(values)) % SUMMARY_LENGTH, signs * values)
    return [float(f"{value:.6g}") for value in sums]
