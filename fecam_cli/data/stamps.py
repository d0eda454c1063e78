"""Cheap marks by which a changed image is noticed without decoding it."""

import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.dataset import Split

SPREAD = 0x9E3779B97F4A7C15  # large and odd, so that a change of size cannot cancel one of time


def stamps(split: Split) -> NDArray[np.uint64]:
    """One value for each sample, which changes when its image does; 0 for a missing file."""
    if isinstance(split.images, np.ndarray):
        values = (zlib.crc32(image.tobytes()) for image in split.images)
    else:
        values = (_file_stamp(path) for path in split.images)
    return np.fromiter(values, np.uint64, len(split))


def _file_stamp(path: Path) -> int:
    try:
        status = path.stat()
    except OSError:
        return 0
    return (status.st_size * SPREAD + status.st_mtime_ns) % 2**64
