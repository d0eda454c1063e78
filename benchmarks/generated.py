"""Features and photos that are made up, where real ones of that size are not at hand."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from fecam_cli.data.samples import Samples
from fecam_cli.records import Source
from fecam_cli.store.features import Features, FeaturesHeader, write_store
from fecam_cli.store.transaction import transaction


def write_features(folder: Path, classes: int, width: int, **rows_per_class: int) -> Path:
    """A store of Gaussian classes, with so many `train` and `test` rows each."""
    rng, names = np.random.default_rng(0), [str(label) for label in range(classes)]
    centres = 0.2 * rng.standard_normal((classes, width), dtype=np.float32)

    def split(count: int) -> tuple[Samples, Iterator[Features]]:
        labels = np.repeat(np.arange(classes), count)
        blocks = (c + rng.standard_normal((count, width), dtype=np.float32) for c in centres)
        ids = np.arange(len(labels)).astype("S7")
        return Samples(class_names=names, ids=ids, labels=labels), blocks

    source = Source(dataset="generated", width=width, non_negative=False)
    header = FeaturesHeader(identity=f"generated-{classes}", source=source, class_names=names)
    with transaction(folder) as change:
        write_store(change, folder, header, {k: split(n) for k, n in rows_per_class.items()})
    return folder


def write_photos(root: Path, classes: int, count: int, size: tuple[int, int], suffix: str) -> Path:
    """Parts of scikit-learn's two photos: `count` of each class in train/, and one in test/."""
    rng, photos = np.random.default_rng(0), load_sample_images().images
    for label, index in np.ndindex(classes, count + 1):
        folder = root / ("train" if index else "test") / f"{label:03}"
        folder.mkdir(parents=True, exist_ok=True)
        top, left = rng.integers(40, size=2) + label // 2 * 37 % 200
        part = Image.fromarray(photos[label % 2][top : top + 180, left : left + 240])
        part.resize(size, Image.Resampling.BILINEAR).save(folder / f"{index:05}{suffix}")
    return root
