"""Keeping the images that were learned out of the test split of a new feature store."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data import leaks
from fecam_cli.data.dataset import Dataset
from fecam_cli.errors import counted
from fecam_cli.evaluation.caveats import known_to_backbone
from fecam_cli.features.loading import require_network
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import Features, FeaturesHeader, Splits

log = logging.getLogger(__name__)


def _kept_rows(blocks: Iterable[Features], is_kept: NDArray[np.bool_]) -> Iterator[Features]:
    start = 0
    for block in blocks:
        yield block[is_kept[start : start + len(block)]]
        start += len(block)


def _warn_of_unknown_training_images(checkpoint: CheckpointHeader, dataset: Dataset) -> None:
    """Warn if the base task has changed since a training that did not record its images."""
    task, train = checkpoint.trained_on, dataset.train
    if checkpoint.is_of_photos or not train.by_class.keys() >= set(task.classes):
        return
    if leaks.task_digest(checkpoint.dataset, train, task) != checkpoint.samples:
        log.warning(
            "the backbone was trained on other images of its classes, and does not record which. "
            "Any that are test images now flatter the accuracy: `fecam train-base --force` "
            "trains it again"
        )


def with_unseen_test_images(
    header: FeaturesHeader, splits: Splits, dataset: Dataset, checkpoint: CheckpointHeader | None
) -> tuple[FeaturesHeader, Splits]:
    """Return a store less the test images that the backbone was trained on, and held-out copies.

    The data's own test split keeps its copies of training images, which a score then counts.
    """
    train, (test, blocks) = splits["train"][0], splits["test"]
    levels = require_network(header.source.network).preprocessing.levels
    is_copy = leaks.held_out_copies(dataset, train, test, levels)
    is_trained = np.zeros(len(test), bool)
    if checkpoint and checkpoint.images:
        is_trained = leaks.were_trained_on(checkpoint.images, test) & ~leaks.are_copies(train, test)
    elif checkpoint and checkpoint.trained_on.classes and not checkpoint.left_frozen:
        _warn_of_unknown_training_images(checkpoint, dataset)
    is_kept = ~(is_copy | is_trained)
    if not is_kept.any():
        raise leaks.LeakError(
            f"the backbone was trained on all the test images of {dataset.name}",
            "train it again with `fecam train-base --force`",
        )
    header = replace(header, test_copies=int(is_copy.sum()), test_trained=int(is_trained.sum()))
    if header.test_copies:
        images = counted(header.test_copies, "held-out image")
        log.info("Leaving out %s with a copy among the training images", images)
    for warning in known_to_backbone(header):
        log.warning("%s", warning)
    return header, {**splits, "test": (test.take(is_kept), _kept_rows(blocks, is_kept))}
