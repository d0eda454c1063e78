"""Test samples lined up with a sequence of tasks, and the judging of any classifier on them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fecam_cli import progress
from fecam_cli.data.protocol import Indices, Listing
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.methods.backend import Backend, Floats, choose_backend
from fecam_cli.methods.family import METHODS, derive
from fecam_cli.methods.formula import Formula
from fecam_cli.methods.model import Classifier
from fecam_cli.methods.moments import History
from fecam_cli.methods.scoring import distances
from fecam_cli.records import Task
from fecam_cli.report import metrics
from fecam_cli.report.results import Result
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Trial:
    tasks: Sequence[Task]
    names: list[str]  # of the columns, in the order learned
    known: list[int]  # how many of them after each task
    features: Floats
    truth: Indices  # each row's column; past the last for a class that is never learned
    task_rows: list[Indices]

    @classmethod
    def of(cls, tasks: Sequence[Task], test: Listing, features: Floats) -> "Trial":
        columns: dict[str, int] = {}
        known = []
        for task in tasks:
            for name in task.classes:
                columns.setdefault(name, len(columns))
            known.append(len(columns))
        by_label = np.array([columns.get(name, len(columns)) for name in test.class_names])
        if (by_label[test.labels] == len(columns)).all():
            raise FecamError(
                f"no test sample is of a fitted class ({some(columns)}): "
                "give the test samples those class names"
            )
        # A domain with no test samples of its own is judged on all those of its classes.
        tested = (
            set() if test.domains is None else {test.domain_names[d] for d in set(test.domains)}
        )
        scopes = [
            Task(classes=t.classes, domain=t.domain if t.domain in tested else None) for t in tasks
        ]
        return cls(
            tasks=tasks,
            names=list(columns),
            known=known,
            features=features,
            truth=by_label[test.labels],
            task_rows=[np.concatenate([test.rows(s, name) for name in s.classes]) for s in scopes],
        )

    def at_step(self, step: int, score: Callable[[Floats, int], Floats]) -> Floats:
        """Distances after one task. Only the last step scores rows of classes not yet seen."""
        classes = self.known[step]
        if step == len(self.tasks) - 1:
            return score(self.features, classes)
        seen = self.truth < classes
        matrix = np.zeros((len(seen), classes), dtype=np.float32)
        if seen.any():
            matrix[seen] = score(self.features[seen], classes)
        return matrix


def warn_of_strangers(test: Listing, tasks: Iterable[Task]) -> None:
    learned = {name for task in tasks for name in task.classes}
    if strangers := [name for name in test.by_class if name not in learned]:
        rows = counted(sum(len(test.by_class[name]) for name in strangers), "test sample")
        log.warning("leaving out %s of classes that are never learned: %s", rows, some(strangers))


def scoring_backend(settings: Settings, features: Floats, classes: int) -> Backend:
    return choose_backend(settings.device, features.size * features.shape[1] * classes)


def replay(
    trial: Trial, formula: Formula, history: History, backend: Backend, last: Classifier
) -> Iterator[Floats]:
    """The distances after each task. `last` is the final classifier."""
    returning = any(len(tasks) > 1 for tasks in history.appearances.values())
    steps = len(trial.tasks)
    # Where old classes never change, every step reads its columns from the last matrix.
    rescored = 0 if METHODS[formula.method].local and not returning else steps - 1
    total = sum(trial.known[:rescored]) + trial.known[-1]
    with progress.track("Scoring", total, "classes") as advance:
        score = partial(distances, backend=backend, advance=advance)
        for step in range(rescored):
            yield trial.at_step(step, partial(score, derive(formula, history.until(step), backend)))
        matrix = score(last, trial.features, trial.known[-1])
    yield from [matrix] * (steps - rescored)


def judge(trial: Trial, matrices: Iterable[Floats], **about: Any) -> tuple[Result, Floats]:
    """The result of one matrix of distances per task, and the last of them."""
    steps, counted_in, start = [], None, 0
    ranks = np.zeros(len(trial.truth), dtype=np.int64)
    for step, matrix in enumerate(matrices):
        if matrix is not counted_in:
            ranks[:], counted_in, start = 0, matrix, 0
        classes = trial.known[step]
        ranks += metrics.count_closer(matrix, trial.truth, start, start := classes)
        steps.append(metrics.score_step(ranks, trial.truth, classes, trial.task_rows[: step + 1]))
    few_shot = any(task.shots for task in trial.tasks)
    result = Result(
        steps=steps,
        few_shot=metrics.few_shot(steps, ranks, trial.task_rows) if few_shot else None,
        confusions=metrics.most_confused(matrix.argmin(axis=1), trial.truth, trial.names),
        tasks=[task.classes for task in trial.tasks],
        **metrics.headline(steps),
        **about,
    )
    return result, matrix
