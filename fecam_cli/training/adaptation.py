"""Whether a base task is enough to adapt on, how strongly, and on which images to check."""

import numpy as np

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.held_out import hold_out
from fecam_cli.data.samples import Samples
from fecam_cli.errors import counted
from fecam_cli.limits import FEWEST_TO_ADAPT_ON
from fecam_cli.records import Task
from fecam_cli.store.checkpoint import Tensors
from fecam_cli.training.probing import enough_of

FEWEST_VALIDATION_IMAGES = 20
LEAST_STRENGTH = 0.6
BROAD_CLASSES, BROAD_IMAGES = 20, 1000  # of a task whose updates are taken in full


def set_aside(dataset: Dataset, train: Samples, seed: int) -> tuple[Samples, Samples]:
    """Return the base task's images to train on, and to validate on: the data's own, if it can."""
    val = dataset.val
    if val:
        own = val.take(np.isin(val.class_names, list(train.by_class))[val.labels])
        if len(own) >= FEWEST_VALIDATION_IMAGES:
            return train, enough_of(own)
    rows = hold_out(train, [Task(classes=list(train.by_class))], seed)
    return train.take(np.setdiff1d(np.arange(len(train)), rows)), train.take(rows)


def too_little(base: Samples, validation: Samples) -> str | None:
    """Return why the base task cannot teach adapters anything, if that is so."""
    if len(base.by_class) < 2:
        return "one class is too little to adapt on"
    if len(base) < FEWEST_TO_ADAPT_ON:
        images = counted(len(base), "image")
        return f"{images} are too few to adapt on: that takes {FEWEST_TO_ADAPT_ON}"
    if len(validation) < FEWEST_VALIDATION_IMAGES:
        return "the classes have too few images to spare some for testing the result"
    return None


def weakened(tensors: Tensors, classes: int, images: int) -> Tensors:
    """Return the trained updates, scaled down if the base task has few classes or few images.

    Such a task teaches a network to drop what tells later classes apart, which its own validation
    images cannot show.
    """
    breadth = min(1.0, classes / BROAD_CLASSES, images / BROAD_IMAGES)
    strength = LEAST_STRENGTH + (1 - LEAST_STRENGTH) * breadth
    return {k: np.asarray(strength * t) if k.endswith(".scale") else t for k, t in tensors.items()}
