"""Training samples that are set aside for validation, where the data has no split for that."""

from collections.abc import Sequence

import numpy as np

from fecam_cli.data.copies import copy_groups
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.data.shots import draw
from fecam_cli.records import Task

SHARE = 0.2  # of each class in each task
# Every setting scores all these rows, and this many know an accuracy to within a point.
ENOUGH_ROWS, ENOUGH_PER_CLASS = 2500, 10


def hold_out(train: Samples, tasks: Sequence[Task], seed: int) -> Indices:
    """Return the training rows to set aside: some of each class, and no few-shot task's shots.

    The copies of an image go together. One that has a copy in another class or domain stays.
    """
    _, groups, sizes = np.unique(copy_groups(train), return_inverse=True, return_counts=True)
    chosen: list[int] = []
    enough = max(ENOUGH_ROWS // sum(len(task.classes) for task in tasks), ENOUGH_PER_CLASS)
    for task in tasks:
        for name in task.classes:
            rows = train.rows(Task(classes=[name], domain=task.domain), name)
            distinct = len(np.unique(groups[rows]))
            count = min(max(1, round(SHARE * distinct)), enough, distinct - 1)
            if name in task.shots:
                rows = np.setdiff1d(rows, train.rows(task, name))
            own, first, counts = np.unique(groups[rows], return_index=True, return_counts=True)
            candidates = np.sort(rows[first[counts == sizes[own]]])  # with all their copies here
            chosen += draw(candidates.tolist(), name, count, seed)
    return np.flatnonzero(np.isin(groups, groups[chosen]))
