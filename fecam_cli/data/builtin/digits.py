"""The handwritten digits that come with scikit-learn."""

from pathlib import Path

import numpy as np

from fecam_cli.data.builtin.base import Builtin
from fecam_cli.data.samples import Sample


def _read(_: Path) -> list[Sample]:
    """Return the digits as RGB images of 8 × 8 pixels. They need no folder."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    gray = np.rint(digits.images * (255 / 16)).astype(np.uint8)  # the levels run from 0 to 16
    pixels = np.stack([gray] * 3, axis=-1)
    return [Sample(str(row), pixels[row], str(label)) for row, label in enumerate(digits.target)]


DIGITS = Builtin(name="digits", classes=10, read=_read)
