"""Taking a learner through its tasks: the last network, the exemplars, the phases and resuming."""

import copy
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fecam_cli import machine
from fecam_cli.errors import DivergedError, RowError, counted, some
from fecam_cli.features.backbone import count_parameters
from fecam_cli.features.backbones.trained import tensors_under
from fecam_cli.records import Task
from fecam_cli.store.checkpoint import Tensors
from fecam_cli.store.learner_state import Position, read_state
from fecam_cli.training import distributed
from fecam_cli.training.batches import Rows
from fecam_cli.training.current_task import CurrentTask
from fecam_cli.training.images import Images
from fecam_cli.training.learner import Learner, Phase
from fecam_cli.training.networks import HEADS
from fecam_cli.training.schedule import Schedule
from fecam_cli.training.trainer import Trainer
from fecam_cli.training.unsaved import unsaved_attributes

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 30  # on a GPU, saving may take longer than an epoch
NO_ROWS: Rows = np.empty(0, np.int64)

Outcome = Mapping[str, NDArray[Any]]  # of the test after one task


def _bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@dataclass(frozen=True, kw_only=True)
class Kept:
    """What a learner holds after its last task."""

    exemplars: int
    parameters: int
    stored_bytes: int  # all but one backbone, which every method has


@dataclass(kw_only=True)
class IncrementalTraining:
    """One learner on one sequence of tasks. The same training resumes where it was stopped."""

    name: str
    learner: Learner
    backbone: nn.Module  # that the learner was built with
    tasks: Sequence[Task]
    images: Images  # whose labels number the classes in the order in which they arrive
    memory: int
    seed: int
    is_pretrained: bool
    base: Callable[[], Tensors] | None  # gives the checkpoint of `train-base`, if it starts there
    test: Callable[[int], Outcome]  # is called after each task, with its number
    file: Path  # of the saved state
    stamp: str  # a digest of all that decides the result
    keep: Callable[[Position, Tensors], None]  # writes that file

    outcomes: list[Outcome] = field(default_factory=list)
    _began: float = field(default_factory=time.monotonic)
    _last_save: float = field(default_factory=time.monotonic)
    _at_the_start: dict[str, str] = field(default_factory=dict)
    _can_resume: bool = True

    @property
    def seconds(self) -> float:
        """The time spent so far, with that before any stop."""
        return time.monotonic() - self._began

    def run(self) -> Kept:
        """Learn and test every task that is left."""
        learner = self.learner
        backbone_bytes = _bytes_of(self.backbone)
        learner.exemplars = NO_ROWS
        saved = read_state(self.file, self.stamp)
        resumed_task = saved[0].task if saved else 0
        for number in range(resumed_task):
            self._grow(number)
        for number in range(resumed_task, len(self.tasks)):
            if saved and number == resumed_task:
                self._resume(*saved)
            else:
                self._learn(number)
            self._finish()
            self.outcomes.append(self.test(number))
        exemplar_bytes = len(learner.exemplars) * self.images.bytes_per_image
        return Kept(
            exemplars=len(learner.exemplars),
            parameters=count_parameters(learner),
            stored_bytes=_bytes_of(learner) - backbone_bytes + exemplar_bytes,
        )

    def _seed(self, *place: int) -> int:
        return int(np.random.SeedSequence([self.seed, *place]).generate_state(1)[0])

    def _grow(self, number: int) -> None:
        """Give the learner a task, with a copy of its network if it needs one."""
        learner, tasks, samples = self.learner, self.tasks, self.images.samples
        earlier = [name for task in tasks[:number] for name in task.classes]
        own = tasks[number].classes
        learner.task = CurrentTask(
            number=number,
            old=len(set(earlier)),
            classes=len({*earlier, *own}),
            old_share=len(earlier) / (len(earlier) + len(own)),
            new_rows=np.concatenate([samples.rows(tasks[number], name) for name in own]),
            exemplars=learner.exemplars,
            memory=self.memory,
            images=self.images,
            seed=self._seed(number),
            is_pretrained=self.is_pretrained,
        )
        if number and learner.NEEDS_PREVIOUS:
            learner.previous = copy.deepcopy(learner.network)
        torch.manual_seed(learner.task.seed)
        learner.grow()
        self.images.hardware.place(learner).eval().requires_grad_(False)
        if number == 0:
            self._at_the_start = unsaved_attributes(learner)

    def _learn(self, number: int) -> None:
        learner = self.learner
        self._grow(number)
        if number == 0 and self.base:
            self._start_from(self.base())
        if not self._is_shared_task:
            learner.begin()
            distributed.copy_first(learner)
        self._train_phases(Position(task=number), {})

    @property
    def _is_shared_task(self) -> bool:
        """Whether `train-base` has done the training of the learner's present task."""
        return self.learner.task.number == 0 and self.learner.FIRST_TASK == "shared"

    def _start_from(self, base: Tensors) -> None:
        """Take the weights of `train-base`, whose head may be of another kind."""
        network, task = self.learner.network, self.learner.task
        self.backbone.load_state_dict(tensors_under("backbone.", base))
        self._began = time.monotonic()  # the base task is shared, so its time is no row's
        if self.learner.FIRST_TASK == "shared":
            kind = HEADS["cosine" if "directions" in base else "linear"]
            head = kind(self.learner.feature_dim, task.classes)
            head.load_state_dict({name: torch.tensor(base[name]) for name in head.state_dict()})
            some_rows = task.new_rows[:: max(1, len(task.new_rows) // 512)]
            length = float(task.features(network, some_rows).norm(dim=1).mean())
            network.head.imitate(head, length)

    def _resume(self, position: Position, saved: Tensors) -> None:
        """Load a saved state, and train what is left of its task."""
        learner = self.learner
        log.info("Resuming %s in task %d", self.name, position.task)
        learner.exemplars = saved["exemplars"]
        self._grow(position.task)
        state = tensors_under("learner.", saved)
        for name, tensor in state.items():
            if "." not in name and not isinstance(getattr(learner, name, None), nn.Parameter):
                setattr(learner, name, tensor.to(self.images.hardware.device))
        learner.load_state_dict(state)
        for number in range(position.task):
            outcome = tensors_under(f"outcome.{number}.", saved)
            self.outcomes.append({name: tensor.numpy() for name, tensor in outcome.items()})
        self._began -= position.seconds
        self._train_phases(position, saved)

    def _train_phases(self, start: Position, saved: Tensors) -> None:
        phases = () if self._is_shared_task else self.learner.phases()
        for index, phase in enumerate(chain(phases, self.learner.later_phases())):
            if index == start.phase and saved:
                phase = replace(phase, rows=saved["rows"])  # the network may have chosen them
                self._train(phase, start, saved)
            elif index >= start.phase:
                self._train(phase, Position(task=start.task, phase=index), {})

    def _schedule(self, phase: Phase, position: Position) -> Schedule:
        names = ("epochs", "lr", "weight_decay", "milestones", "batch_size", "optimizer")
        values = {name: getattr(self.learner, name) for name in names}
        values |= {name: value for name, value in vars(phase).items() if value is not None}
        is_tuned = self.is_pretrained or self.learner.FIRST_TASK == "frozen"
        return Schedule(
            recipe="tune" if is_tuned else "scratch",
            seed=self._seed(position.task, position.phase),
            **{name: values[name] for name in names},
        )

    def _train(self, phase: Phase, start: Position, saved: Tensors) -> None:
        """Train one phase to its end."""
        learner, task, schedule = self.learner, self.learner.task, self._schedule(phase, start)
        rows = distributed.from_first(task.rows if phase.rows is None else phase.rows)
        task.check_allowed(rows)
        schedule.check_size(len(rows))
        for part in phase.learns:
            part.requires_grad_(True)
            # A pretrained network keeps its BatchNorm statistics, as in `train-base`.
            if isinstance(part, nn.Module):
                part.train(schedule.recipe == "scratch")
        trainer = Trainer(learner, phase.loss or learner.loss, schedule, self.images.hardware)
        trainer.restore_optimizer(saved, start.steps)

        def save(epochs: int, is_stopping: bool) -> None:
            is_due = time.monotonic() - self._last_save > SECONDS_BETWEEN_SAVES
            if is_stopping or is_due or epochs == schedule.epochs:
                self._save(replace(start, steps=trainer.steps), trainer, rows)

        log.info(
            "Training %s on task %d of %d%s: %s, %s",
            *(self.name, task.number, len(self.tasks) - 1),
            f", phase {start.phase + 1}" if start.phase else "",
            *(counted(len(rows), "image"), counted(schedule.epochs, "epoch")),
        )
        try:
            trainer.train(self.images.augmented(rows), task.labels(rows), save, logging.DEBUG)
        except DivergedError as error:
            raise RowError(
                f"{self.name} has diverged in task {task.number}, as {error.cause}",
                f"give its row a lower rate, such as (lr={learner.lr / 10:g}), or use --no-amp",
            ) from None
        learner.eval().requires_grad_(False).zero_grad()
        distributed.copy_first(learner)

    def _save(self, position: Position, trainer: Trainer, rows: Rows) -> None:
        """Write the state, unless the learner has learned something that the file cannot hold."""
        now = unsaved_attributes(self.learner)
        changed = [name for name, value in now.items() if value != self._at_the_start.get(name)]
        if changed and self._can_resume:
            self._can_resume = False
            log.warning(
                "if %s is stopped, it will go back to an earlier task, as only tensors are saved "
                "and not its %s",
                *(self.name, some(changed)),
            )
        if machine.rank() > 0 or not self._can_resume:
            return
        tensors = {f"learner.{name}": tensor for name, tensor in trainer.weights().items()}
        tensors |= trainer.optimizer_state()
        tensors |= {"rows": rows, "exemplars": self.learner.task.exemplars}
        for number, outcome in enumerate(self.outcomes):
            tensors |= {f"outcome.{number}.{name}": array for name, array in outcome.items()}
        self.keep(replace(position, seconds=self.seconds), tensors)
        self._last_save = time.monotonic()

    def _finish(self) -> None:
        """Choose the exemplars, and let the learner end its task."""
        learner, task = self.learner, self.learner.task
        torch.manual_seed(task.seed)
        if learner.KEEPS_EXEMPLARS:
            chosen = task.herded(learner.network, self.memory // task.classes)
            learner.exemplars = distributed.from_first(chosen)
        learner.finish()
        if hasattr(learner, "previous"):
            del learner.previous
        distributed.copy_first(learner)
