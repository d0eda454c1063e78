"""The rows on which settings are chosen. They never come from the test split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.data.held_out import hold_out
from fecam_cli.data.leaks import are_copies
from fecam_cli.data.samples import Indices
from fecam_cli.errors import FecamError, counted
from fecam_cli.records import Task
from fecam_cli.store.features import FeatureStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationRows:
    features: Floats
    labels: list[str]
    held_out: Indices | None  # their rows in the training split, unless they have their own


def validation_rows(store: FeatureStore, tasks: Sequence[Task], seed: int) -> ValidationRows:
    """Return the data's validation rows of these tasks' classes, or else some training rows."""
    split, rows = store.train, np.empty(0, dtype=np.int64)
    if store.val:
        wanted = np.isin(
            store.header.class_names, [name for task in tasks for name in task.classes]
        )
        split = store.val
        is_copy = are_copies(store.train.samples, store.val.samples)
        rows = np.flatnonzero(wanted[store.val.samples.labels] & ~is_copy)
        if is_copy.any():
            copies = counted(int(is_copy.sum()), "validation sample")
            log.info("Leaving out %s with a copy among the training samples", copies)
    if not len(rows):
        split = store.train
        rows = hold_out(store.train.samples, tasks, seed)
    if not len(rows):
        raise FecamError(
            "no class has a training sample to spare", "give the data a validation split"
        )
    labels = [store.header.class_names[label] for label in split.samples.labels[rows]]
    return ValidationRows(split.features(rows), labels, rows if split is store.train else None)
