"""What a learner may know of the task that it is on, and the images that it may see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as nnf

from fecam_cli import interrupts
from fecam_cli.errors import FecamError
from fecam_cli.training.batches import Rows
from fecam_cli.training.images import Images
from fecam_cli.training.networks import Classifier
from fecam_cli.training.trainer import Batch


def herd(features: Tensor, count: int) -> list[int]:
    """Choose rows one by one, so that their mean stays nearest to that of all (Welling, 2009)."""
    points = nnf.normalize(features).cpu()
    mean, total = points.mean(dim=0), torch.zeros(points.shape[1])
    chosen: list[int] = []
    for size in range(1, min(count, len(points)) + 1):
        gaps = (mean - (total + points) / size).norm(dim=1)
        gaps[chosen] = torch.inf
        chosen.append(int(gaps.argmin()))
        total += points[chosen[-1]]
    return chosen


@dataclass(frozen=True, kw_only=True)
class CurrentTask:
    """One task. A row is the number of a training image, and a label the number of a class."""

    number: int  # from 0
    old: int  # how many classes were known before it
    classes: int  # and how many are known with it
    old_share: float  # r: the earlier tasks' classes, as a share of theirs and this task's
    new_rows: Rows
    exemplars: Rows  # by class, and within a class in the order in which they were chosen
    memory: int  # how many exemplars may be kept
    images: Images
    seed: int
    is_pretrained: bool

    @cached_property
    def rows(self) -> Rows:
        """The task's own rows, and the exemplars."""
        return np.concatenate([self.new_rows, self.exemplars])

    @cached_property
    def first(self) -> int:
        """The lowest label among the task's own images. Unless classes return, that is `old`."""
        return int(self.labels(self.new_rows).min())

    def labels(self, rows: Rows) -> Rows:
        return self.images.samples.labels[rows]

    def check_allowed(self, rows: Rows) -> None:
        """Refuse rows of earlier or later tasks, other than the exemplars."""
        if not np.isin(rows, self.rows).all():
            raise FecamError(
                "the learner asks for images that are neither of this task nor exemplars",
                "take the rows from `self.task.rows`",
            )

    def features(self, network: Classifier, rows: Rows) -> Tensor:
        """Return a network's features (rows, D) of some images, without augmentation."""
        self.check_allowed(rows)
        return self.images.apply(network.features, network, rows)

    def by_class(self, values: Tensor, rows: Rows) -> list[Tensor]:
        """Split values that belong to these rows by class, in the order of the labels."""
        labels = self.labels(rows)
        return [values[np.flatnonzero(labels == label)] for label in np.unique(labels)]

    def mean_directions(self, network: Classifier, rows: Rows) -> Tensor:
        """Return the mean of each class's unit features among these rows, at unit length."""
        classes = self.by_class(nnf.normalize(self.features(network, rows)), rows)
        return nnf.normalize(torch.stack([features.mean(dim=0) for features in classes]))

    def batches(self, rows: Rows, size: int) -> Iterator[Batch]:
        """Yield some images once, shuffled and augmented, in batches of about `size`."""
        self.check_allowed(rows)
        order = np.random.default_rng(self.seed).permutation(len(rows))
        steps = np.array_split(order, max(1, round(len(rows) / size)))
        source = self.images.augmented(rows)
        for step, images in zip(steps, source(steps, 0, [self.seed]), strict=True):
            interrupts.check()
            yield Batch(images, torch.as_tensor(self.labels(rows[step]), device=images.device))

    def herded(self, network: Classifier, per_class: int) -> Rows:
        """Return exemplars of every class. An old class keeps those that were chosen first."""
        labels, present = self.labels(self.rows), set(self.labels(self.new_rows).tolist())
        chosen = []
        for label in range(self.classes):
            rows = self.rows[labels == label]
            if label in present:
                rows = rows[herd(self.features(network, rows), per_class)]
            chosen.append(rows[:per_class])
        return np.concatenate(chosen)
