"""A backbone must not have been trained on what the protocol presents as new, or as a test."""

from collections.abc import Collection, Sequence

import numpy as np

from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, some
from fecam_cli.records import Network, Task, name_digest
from fecam_cli.settings import Settings


class LeakError(FecamError):
    """The backbone has seen what would be scored as unseen."""


def is_upper_bound(network: Network | None) -> bool:
    """Return whether the backbone was trained on all classes, with `--upper-bound`."""
    return bool(network and network.training.get("upper_bound"))


def copies_of_training_images(train: Samples, test: Samples, tasks: Sequence[Task]) -> int | None:
    """Return how many of the scored test images have the very pixels of a learned image.

    Returns None for imported features, whose images are not known.
    """
    if train.fingerprints is None or test.fingerprints is None:
        return None
    classes = [(task, name) for task in tasks for name in task.classes]
    learned = np.concatenate([train.rows(task, name) for task, name in classes])
    scored = np.isin(test.class_names, [name for _, name in classes])[test.labels]
    return int(np.isin(test.fingerprints[scored], train.fingerprints[learned]).sum())


def check_tasks(network: Network | None, tasks: Sequence[Task]) -> None:
    """Refuse tasks that bring in, after the first, a class that the backbone was trained on."""
    if network is None or network.trained_on is None or is_upper_bound(network):
        return
    trained = set(network.trained_on.classes)
    trained_domain = network.trained_on.domain
    leaked = []
    for task in tasks[1:]:
        if task.domain is None or trained_domain is None or task.domain == trained_domain:
            leaked += [n for n in task.classes if n in trained or name_digest(n) in trained]
    if leaked:
        own = Settings.recorded(network.training).only("protocol")
        raise LeakError(
            f"the backbone was trained on {some(dict.fromkeys(leaked))}, which these tasks bring "
            "in later, so the result would leak",
            f"keep the base task that it was trained with ({own.as_flags()}), or train another in "
            "another --run-dir",
        )


def check_split(base: Task, trained: Settings, data: Settings, classes: Collection[str]) -> None:
    """Refuse a split that puts training images of the backbone among the test images."""
    own = Settings(test_fraction=trained.test_fraction, split_seed=trained.split_seed)
    same_data = base.classes and set(base.classes) <= {*classes, *map(name_digest, classes)}
    if same_data and data.test_fraction and own.over(data) != data:
        raise LeakError(
            "the backbone was trained on another split of these images, so it has seen some of "
            "the test images",
            f"use {own.as_flags()}",
        )
