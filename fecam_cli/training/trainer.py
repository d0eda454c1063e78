"""The one training loop. It owns the optimizer, the precision, the processes and the signals."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fecam_cli import interrupts, machine, progress
from fecam_cli.errors import DivergedError
from fecam_cli.features.hardware import Hardware
from fecam_cli.training import distributed
from fecam_cli.training.batches import Batches, Rows
from fecam_cli.training.networks import stored_name
from fecam_cli.training.schedule import Schedule

log = logging.getLogger(__name__)

MOMENTUM = 0.9
MAX_GRADIENT = 1.0  # the norm to which it is cut, when a whole pretrained network is tuned
STEPS_BETWEEN_CHECKS = 20  # reading the loss makes a GPU wait
# The name in a saved state of each tensor that an optimizer keeps for a parameter.
STORED_AS = {
    "momentum_buffer": "momentum",
    "exp_avg": "mean",
    "exp_avg_sq": "square",
    "step": "step",
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=MOMENTUM),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}

State = Mapping[str, NDArray[Any]]


class Batch(NamedTuple):
    """The images of one step, and the step's place in the schedule."""

    images: Tensor  # (N, 3, size, size), augmented and normalized
    labels: Tensor  # (N,) classes are numbered from 0, in the order in which they arrive
    step: int = 0  # within the epoch
    epoch: int = 0
    epochs: int = 1


Loss = Callable[[Batch], Tensor]


class _Objective(nn.Module):
    """A model whose forward pass is its loss, as DistributedDataParallel needs it."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(batch)


class Trainer:
    """Lowers a loss by the model's parameters that require a gradient.

    The caller sets which of the model's parts are in training mode.
    """

    def __init__(
        self, model: nn.Module, loss: Loss, schedule: Schedule, hardware: Hardware
    ) -> None:
        self.model, self.loss = hardware.place(model), loss
        self.schedule, self.hardware = schedule, hardware
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = OPTIMIZERS[schedule.optimizer](
            list(self.trained.values()), lr=schedule.lr, weight_decay=schedule.weight_decay
        )
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.half)
        self.steps = 0

    def weights(self) -> State:
        """Return the model's tensors, less those of a frozen network under adapters."""
        return {
            stored_name(name): tensor.cpu().numpy()
            for name, tensor in self.model.state_dict().items()
            if not name.startswith("backbone.frozen.")
        }

    def state(self) -> State:
        """Return the weights, and all else that a resumed run needs."""
        return {**self.weights(), **self.optimizer_state()}

    def optimizer_state(self) -> State:
        state = {}
        for name, parameter in self.trained.items():
            for kind, tensor in self.optimizer.state[parameter].items():
                state[f"{STORED_AS[kind]}.{stored_name(name)}"] = tensor.cpu().numpy()
        scaling = self.scaler.state_dict()
        if scaling:
            state["loss_scaling"] = np.array([scaling["scale"], scaling["_growth_tracker"]])
        return state

    def restore(self, state: State, steps: int) -> None:
        """Go on from what `state` returned after so many steps."""
        names = (name for name in self.model.state_dict() if stored_name(name) in state)
        weights = {name: torch.tensor(state[stored_name(name)]) for name in names}
        self.model.load_state_dict(weights, strict=False)
        self.restore_optimizer(state, steps)

    def restore_optimizer(self, state: State, steps: int) -> None:
        self.steps = steps
        for (name, parameter), (kind, prefix) in product(self.trained.items(), STORED_AS.items()):
            saved = state.get(f"{prefix}.{stored_name(name)}")
            if saved is not None:
                place = torch.empty(()) if kind == "step" else torch.empty_like(parameter)
                self.optimizer.state[parameter][kind] = place.copy_(torch.tensor(saved))
        if self.scaler.is_enabled() and "loss_scaling" in state:
            scale, growth = state["loss_scaling"]
            saved_scaling = {"scale": float(scale), "_growth_tracker": int(growth)}
            self.scaler.load_state_dict(self.scaler.state_dict() | saved_scaling)

    def _step(self, objective: Loss, batch: Batch) -> Tensor:
        """Take one optimizer step on a batch, and return its loss."""
        seed = np.random.SeedSequence([self.schedule.seed, self.steps, machine.rank()])
        torch.manual_seed(int(seed.generate_state(1)[0]))  # for dropout, wherever the run resumes
        self.optimizer.zero_grad()
        with self.hardware.exact():
            with self.hardware.autocast():
                loss = objective(batch)
            self.scaler.scale(loss).backward()
        if self.schedule.recipe == "tune":
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.trained.values(), MAX_GRADIENT)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.steps += 1
        return loss.detach()

    def _checked_mean(self, losses: list[Tensor], epoch: int) -> float:
        """Return the mean of these losses, or raise in all processes if one's is not finite."""
        mean = float(torch.stack(losses).mean())
        if distributed.all_max(not math.isfinite(mean)):
            raise DivergedError(
                f"the loss is no longer finite in epoch {epoch + 1}",
                f"start again with --force and an --lr below {self.schedule.lr:g}, or with "
                "--no-amp",
            )
        return mean

    def train(
        self, batches: Batches, labels: Rows, save: Callable[[int, bool], None], log_level: int
    ) -> None:
        """Train to the end of the schedule, and log each epoch at `log_level`.

        `save` gets the number of whole epochs done, and whether a signal is stopping the training.
        """
        if self.hardware.is_cuda:
            torch.backends.cudnn.benchmark = True
        parallel = distributed.data_parallel(_Objective(self.model, self.loss), self.hardware)
        objective = self.hardware.runner(parallel)
        epochs, per_epoch = self.schedule.epochs, len(self.schedule.steps(len(labels), 0))
        with progress.track("Training", epochs * per_epoch, "steps", self.steps) as advance:
            for epoch in range(self.steps // per_epoch, epochs):
                began = time.monotonic()
                # A signal waits for the end of a step, as a state from within one cannot resume.
                with interrupts.deferred():
                    loss, stop = self._epoch(objective, batches, labels, epoch, advance)
                    save(self.steps // per_epoch, bool(stop))
                    if stop:
                        # Wait for the save, since torchrun kills the rest when one process exits.
                        distributed.all_max(0)
                        raise interrupts.Interrupted(stop)
                seconds = time.monotonic() - began
                log.log(
                    log_level, "Epoch %d/%d: loss %.3f, %.0f s", epoch + 1, epochs, loss, seconds
                )

    def _epoch(
        self,
        objective: Loss,
        batches: Batches,
        labels: Rows,
        epoch: int,
        advance: Callable[[int], None],
    ) -> tuple[float, int]:
        """Run what is left of an epoch. Return its mean loss, and any signal that cut it short."""
        steps = self.schedule.steps(len(labels), epoch)
        start, losses, stop = self.steps % len(steps), [], 0
        images = batches(steps, start, [self.schedule.seed, epoch, machine.rank()])
        for step, (rows, inputs) in enumerate(zip(steps[start:], images, strict=True), start):
            self.optimizer.param_groups[0]["lr"] = self.schedule.rate(self.steps, len(steps))
            targets = self.hardware.receive(torch.from_numpy(labels[rows]))
            batch = Batch(inputs, targets, step, epoch, self.schedule.epochs)
            losses.append(self._step(objective, batch))
            advance(1)
            stop = distributed.all_max(interrupts.received() or 0)
            if stop:
                break
            if self.steps % STEPS_BETWEEN_CHECKS == 0:
                self._checked_mean(losses[-STEPS_BETWEEN_CHECKS:], epoch)
        return self._checked_mean(losses, epoch), stop
