"""A backbone must not have been trained on what the protocol presents as new, or as a test."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.copies import Digests, digests_of_images, known_digests
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, some
from fecam_cli.records import Network, Task, digest, name_digest
from fecam_cli.settings import Settings


class LeakError(FecamError):
    """The backbone has seen what would be scored as unseen."""


def is_upper_bound(network: Network | None) -> bool:
    """Return whether the backbone was trained on all classes, with `--upper-bound`."""
    return bool(network and network.training.get("upper_bound"))


def copies_of_training_images(
    train: Samples, test: Samples, tasks: Sequence[Task], added: Sequence[Digests] = ()
) -> int | None:
    """Return how many of the scored test samples have the very pixels or features of a learned one.

    `added` has the fingerprints of images that were learned besides `train`. Returns None for a
    store that has no digests.
    """
    of_train, of_test = known_digests(train), known_digests(test)
    if of_train is None or of_test is None:
        return None
    classes = [(task, name) for task in tasks for name in task.classes]
    learned = np.concatenate(
        [*(of_train[train.rows(task, name)] for task, name in classes), *added]
    )
    scored = np.isin(test.class_names, [name for _, name in classes])[test.labels]
    return int(np.isin(of_test[scored], learned).sum())


def are_copies(train: Samples, others: Samples) -> NDArray[np.bool_]:
    """Return which of the `others` are known to have a copy in `train`."""
    of_train, of_others = known_digests(train), known_digests(others)
    if of_train is None or of_others is None:
        return np.zeros(len(others), bool)
    return np.isin(of_others, of_train)


def held_out_copies(
    dataset: Dataset, train: Samples, test: Samples, levels: str | None
) -> NDArray[np.bool_]:
    """Return which images are no test images after all, as they were held out from their copies.

    `train` and `test` are the data set's splits with their fingerprints, and `levels` is the value
    of `--levels`. A known data set keeps all its test images, as in the published results.
    """
    from fecam_cli.data.near_copies import are_near_copies  # which loads Pillow

    if dataset.builtin or not dataset.settings.test_fraction:
        return np.zeros(len(test), bool)
    is_copy = are_copies(train, test) | are_near_copies(train, test, levels)
    if is_copy.all():
        raise LeakError(
            f"every image that is held out of {dataset.name} is a copy of a training image",
            "remove the copies, or give it a test split",
        )
    return is_copy


def task_digest(dataset_name: str, train: Samples, task: Task) -> str:
    """Return the digest by which a checkpoint knows the list of its training samples."""
    rows = np.concatenate([train.rows(task, name) for name in task.classes])
    return digest(dataset_name, task.classes, train.ids_of(rows))


def record_of_images(train: Samples, task: Task) -> dict[str, bytes]:
    """Return the digests of a task's image files by class, as a checkpoint keeps them."""
    rows = [train.rows(task, name) for name in task.classes]
    digests = digests_of_images(train.images_of(np.concatenate(rows))).astype("<u8")
    by_class = np.split(digests, np.cumsum([len(each) for each in rows])[:-1])
    return {
        name: np.unique(own).tobytes() for name, own in zip(task.classes, by_class, strict=True)
    }


def were_trained_on(record: Mapping[str, bytes], samples: Samples) -> NDArray[np.bool_]:
    """Return which of these images are in a checkpoint's `record_of_images`, under any name."""
    trained = np.frombuffer(b"".join(record.values()), "<u8")
    return np.isin(digests_of_images(samples.images_of()), trained)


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
