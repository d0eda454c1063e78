"""Test samples lined up with a sequence of tasks, and the score of any classifier on them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fecam_cli import progress
from fecam_cli.classifier.backend import Backend, Floats
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.evaluation import metrics
from fecam_cli.records import Task
from fecam_cli.report.results import Result

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, tasks: Sequence[Task], test: Samples, features: Floats) -> None:
        self.tasks, self.features = tasks, features
        self.columns: dict[str, int] = {}  # of each class, in the order learned
        self.known: list[int] = []  # how many of them after each task
        for task in tasks:
            for name in task.classes:
                self.columns.setdefault(name, len(self.columns))
            self.known.append(len(self.columns))
        labels = {name: label for label, name in enumerate(test.class_names)}
        self.class_order = [labels[name] for name in self.columns if name in labels]
        # Each row's column; past the last for a class that is never learned.
        by_label = [self.columns.get(name, len(self.columns)) for name in test.class_names]
        self.truth = np.array(by_label, dtype=np.int64)[test.labels]
        if (self.truth == len(self.columns)).all():
            raise FecamError(
                f"no test sample is of a fitted class ({some(self.columns)}): "
                "give the test samples those class names"
            )
        # A domain with no test samples of its own is scored on all those of its classes.
        tested = [] if test.domains is None else [test.domain_names[d] for d in set(test.domains)]
        scopes = [
            Task(classes=t.classes, domain=t.domain if t.domain in tested else None) for t in tasks
        ]
        self.task_rows = [np.concatenate([test.rows(s, n) for n in s.classes]) for s in scopes]

    def at_step(self, step: int, distances: Callable[[Floats], Floats]) -> Floats:
        """The distances after one task. Only the last step scores rows of classes not yet seen."""
        if step == len(self.tasks) - 1:
            return distances(self.features)
        seen = self.truth < self.known[step]
        matrix = np.zeros((len(seen), self.known[step]), dtype=np.float32)
        if seen.any():
            matrix[seen] = distances(self.features[seen])
        return matrix

    def replay(self, classifier: IncrementalClassifier, backend: Backend) -> Iterator[Floats]:
        """The classifier's distances after each task."""
        steps = classifier.replay()[-len(self.tasks) :]  # a single task stands for the last step
        earlier = steps[: steps.index(classifier)]
        total = sum(self.known[: len(earlier)]) + self.known[-1]
        with progress.track("Scoring", total, "classes") as advance:
            for step, then in enumerate(earlier):
                yield self.at_step(step, partial(then.distances, backend=backend, advance=advance))
            matrix = classifier.distances(self.features, backend, advance)
        yield from [matrix] * (len(steps) - len(earlier))

    def score(self, matrices: Iterable[Floats], **fields: Any) -> tuple[Result, Floats]:
        """The result of one matrix of distances per task, and the last of those matrices."""
        steps, counted_in, start = [], None, 0
        ranks = np.zeros(len(self.truth), dtype=np.int64)
        for step, matrix in enumerate(matrices):
            if matrix is not counted_in:
                ranks[:], counted_in, start = 0, matrix, 0
            classes = self.known[step]
            ranks += metrics.count_closer(matrix, self.truth, start, start := classes)
            scored = metrics.score_step(ranks, self.truth, classes, self.task_rows[: step + 1])
            steps.append(replace(scored, domain=self.tasks[step].domain))
        few_shot = any(task.shots for task in self.tasks)
        result = Result(
            steps=steps,
            few_shot=metrics.few_shot(steps, ranks, self.task_rows) if few_shot else None,
            confusions=metrics.most_confused(matrix.argmin(axis=1), self.truth, list(self.columns)),
            tasks=[task.classes for task in self.tasks],
            class_order=self.class_order,
            **metrics.headline(steps),
            **fields,
        )
        return result, matrix

    def score_classifier(
        self, classifier: IncrementalClassifier, backend: Backend, **fields: Any
    ) -> tuple[Result, Floats]:
        formula = classifier.formula
        named = {
            "method": formula.method,
            "label": formula.method,
            "description": formula.describe(),
        }
        return self.score(self.replay(classifier, backend), **named | fields)


def warn_of_unlearned_classes(test: Samples, tasks: Iterable[Task]) -> None:
    learned = {name for task in tasks for name in task.classes}
    if unlearned := [name for name in test.by_class if name not in learned]:
        rows = counted(sum(len(test.by_class[name]) for name in unlearned), "test sample")
        log.warning("leaving out %s of classes that are never learned: %s", rows, some(unlearned))
