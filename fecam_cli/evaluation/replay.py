"""Test samples lined up with a sequence of tasks, and the score of any classifier on them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fecam_cli import progress
from fecam_cli.classifier.backend import NUMPY, Backend, Floats, scoring_backend
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.scoring import row_blocks
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.evaluation import metrics
from fecam_cli.records import Task
from fecam_cli.report.results import Result

log = logging.getLogger(__name__)

FLOATS_PER_PIECE = 1 << 18  # of distances, which then stay in the cache while they are ranked

Watcher = Callable[[Floats], object]  # is shown the last step's distances, some rows at a time


class Ranking(NamedTuple):
    """All that the metrics need of one classifier's distances, for each test row."""

    rivals: Indices  # as `first_rivals` gives them
    nearest: Indices


class Evaluation:
    """Scores classifiers on test samples after each of some tasks.

    A class's "column" is its number in the order learned. `features` loads the rows that it is
    given, and only one block of rows is held at a time.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        test: Samples,
        features: Callable[[Indices], Floats],
        feature_dim: int,
        needs_known_images: bool = True,
    ) -> None:
        self.tasks, self.features, self.feature_dim = tasks, features, feature_dim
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
        if needs_known_images and (self.truth == len(self.columns)).all():
            raise FecamError(
                f"none of the test images is of a class that was learned ({some(self.columns)})",
                "give some of them those class names. `fecam predict` says of any image whether "
                "it is unknown",
            )
        # A domain with no test samples of its own is scored on all those of its classes.
        tested = [] if test.domains is None else [test.domain_names[d] for d in set(test.domains)]
        self.task_rows: list[Indices] = []  # the test rows of each task
        for task in tasks:
            scope = Task(
                classes=task.classes, domain=task.domain if task.domain in tested else None
            )
            self.task_rows.append(np.concatenate([test.rows(scope, name) for name in task.classes]))

    def backend(self, device: str | None) -> Backend:
        """Return the backend on which to score all the test rows, given `--device`."""
        return scoring_backend(device, len(self.truth), len(self.columns), self.feature_dim)

    def _blocks(self, step: int, backend: Backend) -> list[Indices]:
        """Return the rows to score after a task, in blocks. The last task gets every row."""
        rows = np.flatnonzero((self.truth < self.known[step]) | (step == len(self.tasks) - 1))
        blocks = row_blocks(len(rows), self.known[step], self.feature_dim, backend)
        return [rows[block] for block in blocks]

    def rank(
        self,
        step: int,
        distances: Callable[[Floats], Floats],
        backend: Backend = NUMPY,
        watchers: Sequence[Watcher] = (),
    ) -> Ranking:
        """Return the ranking after one task, by the classifier whose `distances` these are."""
        rivals = np.zeros((len(self.truth), metrics.TOP), dtype=np.int64)
        nearest = np.zeros_like(self.truth)
        size = max(1, FLOATS_PER_PIECE // self.known[step])  # rows in one piece

        def rank_block(block: Indices, matrix: Floats) -> None:
            """Fill in `rivals` and `nearest` for these rows, and call the watchers."""
            for start in range(0, len(block), size):
                rows = block[start : start + size]
                piece = matrix[start : start + size]
                rivals[rows] = metrics.first_rivals(piece, self.truth[rows])
                nearest[rows] = piece.argmin(axis=1)
                for watch in watchers:
                    watch(piece)

        for block in self._blocks(step, backend):
            rank_block(block, distances(self.features(block)))
        return Ranking(rivals, nearest)

    def replay(
        self,
        classifier: IncrementalClassifier,
        backend: Backend,
        watchers: Sequence[Watcher],
        last_only: bool,
    ) -> Iterator[Ranking | None]:
        """Yield the classifier's ranking after each task; with `last_only`, None before it.

        Steps at which the classifier is already the final one share the final ranking.
        """
        steps = classifier.replay()[-len(self.tasks) :]  # a single task stands for the last step
        last = len(steps) - 1
        earlier = [] if last_only else steps[: steps.index(classifier)]
        scored = [*range(len(earlier)), last]
        work = sum(self.known[k] * len(self._blocks(k, backend)) for k in scored)
        with progress.track("Scoring", work, "classes") as advance:

            def rank(step: int, watchers: Sequence[Watcher]) -> Ranking:
                """Return the ranking by the classifier as it was after one task."""
                many = len(self._blocks(step, backend)) > 1
                at_step = steps[step].with_cached_models(backend) if many else steps[step]
                distances = partial(at_step.distances, backend=backend, advance=advance)
                return self.rank(step, distances, backend, watchers)

            yield from (rank(step, ()) for step in range(len(earlier)))
            final = rank(last, watchers)
        for _ in range(len(earlier), last):
            yield None if last_only else final
        yield final

    def score(self, rankings: Iterable[Ranking | None], **fields: Any) -> Result:
        """Return the result of a ranking for each task. All but the last may be None."""
        steps = []
        last_only = False
        for step, (ranking, classes) in enumerate(zip(rankings, self.known, strict=True)):
            if ranking is None:
                scored = metrics.unscored_step(step, classes)
                last_only = True
            else:
                ranks = (ranking.rivals < classes).sum(axis=1)
                nearest = ranking.nearest
                scored = metrics.score_step(ranks, self.truth, classes, self.task_rows[: step + 1])
            steps.append(replace(scored, domain=self.tasks[step].domain))
        few_shot = any(task.shots for task in self.tasks)
        headline = metrics.headline(steps)
        if last_only:
            headline = dict.fromkeys(headline) | {"last_accuracy": steps[-1].accuracy}
        return Result(
            steps=steps,
            last_only=last_only,
            few_shot=metrics.few_shot(steps, ranks, self.task_rows) if few_shot else None,
            confusions=metrics.most_confused(nearest, self.truth, list(self.columns)),
            tasks=[task.classes for task in self.tasks],
            class_order=self.class_order,
            **headline,
            **fields,
        )

    def score_classifier(
        self,
        classifier: IncrementalClassifier,
        backend: Backend,
        watchers: Sequence[Watcher] = (),
        last_only: bool = False,
        **fields: Any,
    ) -> Result:
        """Return a classifier's result over all tasks. `fields` go into it as they are."""
        formula = classifier.formula
        named = {
            "method": formula.method,
            "label": formula.method,
            "description": formula.describe(),
        }
        return self.score(self.replay(classifier, backend, watchers, last_only), **named | fields)


def warn_of_unlearned_classes(test: Samples, tasks: Iterable[Task]) -> None:
    """Warn of the test classes that none of the tasks brings, which are not scored."""
    learned = {name for task in tasks for name in task.classes}
    if unlearned := [name for name in test.by_class if name not in learned]:
        rows = counted(sum(len(test.by_class[name]) for name in unlearned), "test sample")
        log.warning("leaving out %s of classes that were not taught: %s", rows, some(unlearned))
