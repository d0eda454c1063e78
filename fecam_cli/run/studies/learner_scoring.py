"""Training one row's learner, and testing it after each task."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import timm
import torch

from fecam_cli.classifier.backend import Floats
from fecam_cli.data.containers import reading_order
from fecam_cli.data.leaks import copies_of_training_images, held_out_copies
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.errors import FecamError, RowError, counted
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.replay import Evaluation, Ranking, warn_of_unlearned_classes
from fecam_cli.features.hardware import Hardware, choose_hardware
from fecam_cli.records import Task
from fecam_cli.report.results import Result
from fecam_cli.row_syntax import RowRequest
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import check_nothing_was_forgotten
from fecam_cli.store.checkpoint import Tensors, read_checkpoint
from fecam_cli.store.files import write_file
from fecam_cli.store.learner_state import Position, encode_state
from fecam_cli.training.images import Images
from fecam_cli.training.incremental import IncrementalTraining, Outcome
from fecam_cli.training.learner import Learner
from fecam_cli.training.start import Start

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LearnerScoring:
    """The work behind one row. The images are read when they are first needed."""

    order: ClassOrder
    request: RowRequest
    learner: Learner
    start: Start
    starts_from_base: bool
    memory: int
    file: Path  # of the saved state
    stamp: str
    guard: Callable[[], AbstractContextManager[None]]  # reports the errors of a user's learner

    @property
    def _tasks(self) -> list[Task]:
        return self.order.protocol[0]

    @cached_property
    def _class_names(self) -> list[str]:
        """The classes in the order in which they arrive."""
        return list(dict.fromkeys(name for task in self._tasks for name in task.classes))

    @cached_property
    def _hardware(self) -> Hardware:
        return choose_hardware(self.start.settings)

    def _images(self, split: Samples) -> Images:
        """Return a split's images of the tasks' classes, labelled by their order."""
        label_of = {name: label for label, name in enumerate(self._class_names)}
        labels = np.array([label_of.get(name, -1) for name in split.class_names])[split.labels]
        samples = replace(split, labels=labels, class_names=self._class_names).take(labels >= 0)
        samples = samples.take(reading_order(samples.images_of()))
        return Images(samples, self.start.preprocessing, self.start.settings, self._hardware)

    @cached_property
    def _train(self) -> Images:
        return self._images(self.order.dataset.train)

    @cached_property
    def _test(self) -> Images:
        """The test images that a feature store has too."""
        test = self._images(self.order.dataset.test)
        levels = self.start.preprocessing.levels
        is_copy = held_out_copies(self.order.dataset, self._train.samples, test.samples, levels)
        return self._images(test.samples.take(~is_copy)) if is_copy.any() else test

    @cached_property
    def _evaluation(self) -> Evaluation:
        """Its "features" are the rows' numbers, since each task has another network."""
        return Evaluation(self._tasks, self._test.samples, np.asarray, feature_dim=1)

    def _distances(self, rows: Indices | Floats) -> Floats:
        """Return the negated scores of these test rows, which must be fit to be ranked."""
        learner, name = self.learner, self.request.method
        scores = self._test.apply(learner.scores, learner, np.asarray(rows, np.int64)).cpu().numpy()
        if scores.shape != (len(rows), learner.task.classes):
            raise FecamError(
                f"{name} gives scores of the shape {scores.shape} for {len(rows)} images and "
                f"{learner.task.classes} classes",
                "have `scores` give one for each image and known class",
            )
        if np.isnan(scores).any():
            raise RowError(
                f"{name} gives scores that are NaN", "give its row a lower lr, or use --no-amp"
            )
        return -scores

    def _rank(self, number: int) -> Outcome:
        evaluation = self._evaluation
        ranking = evaluation.rank(number, self._distances)
        seen = evaluation.truth < evaluation.known[number]
        right = (ranking.nearest == evaluation.truth)[seen].sum()
        tested = counted(int(seen.sum()), "test image")
        log.info("After task %d: %s of %s right", number, f"{right:,}", tested)
        return ranking._asdict()

    def _base(self) -> Tensors:
        return read_checkpoint(self.order.checkpoint)[1]

    def _keep(self, position: Position, tensors: Tensors) -> None:
        check_nothing_was_forgotten(self.order.context)
        write_file(self.file, encode_state(self.stamp, position, tensors))

    def result(self, description: str) -> Result:
        """Learn and test every task that is left, and return the row's result."""
        dataset, start = self.order.dataset, self.start
        warn_of_unlearned_classes(dataset.test, self._tasks)
        train, evaluation = self._train, self._evaluation
        training = IncrementalTraining(
            name=self.request.label,
            learner=self.learner,
            backbone=start.module,
            tasks=self._tasks,
            images=train,
            memory=self.memory,
            seed=start.settings.seed_or_default,
            is_pretrained=start.base is not None,
            base=self._base if self.starts_from_base else None,
            test=self._rank,
            file=self.file,
            stamp=self.stamp,
            keep=self._keep,
        )
        with self.guard():
            kept = training.run()
        result = evaluation.score(
            (Ranking(**outcome) for outcome in training.outcomes),
            method=self.request.method,
            label=self.request.label,
            description=description,
            trains_network=True,
            seconds=training.seconds,
            copies=copies_of_training_images(train.samples, self._test.samples, self._tasks),
            versions=provenance.versions(
                {"torch": str(torch.__version__), "timm": timm.__version__}
            ),
            **vars(kept),
        )
        labels = {name: label for label, name in enumerate(dataset.train.class_names)}
        return replace(result, class_order=[labels[name] for name in self._class_names])
