"""Digests by which the copies of an image, or of a row of features, are known."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli import machine
from fecam_cli.data.containers import fetched, reading_order
from fecam_cli.data.samples import ImageSource, Samples

Digests = NDArray[np.uint64]

READING_THREADS = 8  # they mostly wait for the disk


def _digest(image: Any) -> int:
    """Return a 64-bit hash of an array, or of a file's bytes; of its name if it cannot be read."""
    if isinstance(image, np.ndarray):
        content = image.tobytes()
    else:
        try:
            with image.open("rb") as file:
                content = file.read()
        except OSError:  # whatever decodes it will say so
            content = str(image).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def digests_of_rows(features: NDArray[np.float32]) -> Digests:
    """Return a hash of each row of features."""
    return np.fromiter(map(_digest, features), np.uint64, len(features))


def digests_of_images(images: Sequence[ImageSource]) -> Digests:
    """Return a hash of each image's file, whatever its name. No image is decoded."""
    order, digests = reading_order(images), np.zeros(len(images), np.uint64)
    workers = 0 if images and isinstance(images[0], np.ndarray) else READING_THREADS
    in_order = fetched(images[row] for row in order.tolist())
    digests[order] = np.fromiter(machine.in_threads(_digest, in_order, workers), np.uint64)
    return digests


def known_digests(samples: Samples) -> Digests | None:
    """Return a number for each sample that only its copies share, if that takes no reading."""
    return samples.row_digests if samples.fingerprints is None else samples.fingerprints


def copy_groups(samples: Samples) -> Digests:
    """Return a number for each sample that only its copies share. It may read every image."""
    known = known_digests(samples)
    if known is not None:
        return known
    if samples.images is None:  # an older store of imported features
        return np.arange(len(samples), dtype=np.uint64)
    return digests_of_images(samples.images_of())
