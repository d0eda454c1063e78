"""The handwritten digits that come with scikit-learn."""

import numpy as np

from fecam_cli.data.dataset import Dataset, Split
from fecam_cli.data.holdout import Holdout


def read_digits(holdout: Holdout) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    gray = np.rint(digits.images * (255 / 16)).astype(np.uint8)  # the levels run from 0 to 16
    pixels, labels = np.stack([gray] * 3, axis=-1), digits.target.astype(np.int64)
    is_test = holdout.draw([str(row) for row in range(len(labels))], labels)
    train, test = (
        Split(ids=[str(row) for row in rows], labels=labels[rows], images=pixels[rows])
        for rows in (np.flatnonzero(~is_test), np.flatnonzero(is_test))
    )
    names = [str(digit) for digit in range(10)]
    return Dataset(name="digits", class_names=names, train=train, test=test, held_out=True)
