"""Whether to adapt: the images that are set aside to tell, and the reasons to stay frozen."""

import numpy as np

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.held_out import hold_out
from fecam_cli.data.samples import Samples
from fecam_cli.errors import counted
from fecam_cli.records import Task
from fecam_cli.store.checkpoint import Validation
from fecam_cli.training.probing import enough_of

FEWEST_IMAGES = 100
FEWEST_VALIDATION_IMAGES = 20


def set_aside(dataset: Dataset, train: Samples, seed: int) -> tuple[Samples, Samples]:
    """The base task's images to train on, and those to validate on: the data's own, if it can."""
    if val := dataset.val:
        own = val.take(np.isin(val.class_names, list(train.by_class))[val.labels])
        if len(own) >= FEWEST_VALIDATION_IMAGES:
            return train, enough_of(own)
    rows = hold_out(train, [Task(classes=list(train.by_class))], seed)
    return train.take(np.setdiff1d(np.arange(len(train)), rows)), train.take(rows)


def too_little(base: Samples, validation: Samples) -> str | None:
    """Why the base task cannot teach adapters anything, if that is so."""
    if len(base.by_class) < 2:
        return "one class is too little to adapt on"
    if len(base) < FEWEST_IMAGES:
        return (
            f"{counted(len(base), 'image')} are too little to adapt on, which takes {FEWEST_IMAGES}"
        )
    if len(validation) < FEWEST_VALIDATION_IMAGES:
        return "the classes have too few images to spare some for validation"
    return None


def no_gain(scores: Validation) -> str | None:
    """Why adapters are not worth keeping, if that is known from these accuracies."""
    images = f"{scores.images:,} validation images"
    if scores.frozen == 100:
        return f"there is no gain to show: it gets all {images} right"
    if scores.adapted is not None and scores.adapted <= scores.frozen:
        return (
            f"adapters gave no gain on {images}: {scores.adapted:.1f}% against {scores.frozen:.1f}%"
        )
    return None
