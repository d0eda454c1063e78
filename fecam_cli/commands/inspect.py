"""`inspect`: how a data set would be read."""

import logging
from dataclasses import dataclass

import numpy as np

from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.images import BrokenImageError, open_image
from fecam_cli.data.samples import Samples
from fecam_cli.errors import counted, some
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    dataset: str
    reader: str
    summary: str
    splits: dict[str, int]  # images in each
    test_fraction: float | None  # if the test split is held out
    classes: list[str]  # in the order of their labels
    counts: dict[str, dict[str, int]]  # by class, then by split
    domains: list[str]
    examples: dict[str, str]  # each class's first sample


def _look_at(split: str, samples: Samples) -> None:
    """Warn of missing files, and of whatever the first image shows."""
    if missing := samples.ids_of(np.flatnonzero(samples.file_signatures == 0)):
        log.warning("%s lacks %s: %s", split, counted(len(missing), "file"), some(missing, 3))
    try:
        open_image(samples.images_of(slice(1))[0], warn=lambda text: log.warning("%s", text))
    except BrokenImageError as error:
        log.warning("%s", error)


def inspect(request: Request) -> Inspection:
    dataset = open_dataset(request.settings, download=False)
    request.check_dataset_flags(dataset.settings)
    splits, names = dataset.splits, dataset.train.class_names
    for split, samples in splits.items():
        _look_at(split, samples)
    for split in ("train", "test"):
        if absent := [name for name in names if name not in splits[split].by_class]:
            log.warning("%s has no image of %s", split, some(absent))
    return Inspection(
        dataset=dataset.name,
        reader=dataset.reader,
        summary=dataset.describe(),
        splits={split: len(samples) for split, samples in splits.items()},
        test_fraction=dataset.settings.test_fraction,
        classes=names,
        counts={n: {k: len(s.by_class.get(n, ())) for k, s in splits.items()} for n in names},
        domains=dataset.train.domain_names,
        examples={
            n: dataset.train.ids_of(rows[:1])[0] for n, rows in dataset.train.by_class.items()
        },
    )
