"""The paper's base training: a cosine head, SGD and a cosine schedule."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli import interrupts, machine, progress
from fecam_cli.data.samples import Pixels
from fecam_cli.errors import FecamError
from fecam_cli.features.architectures import Normalize
from fecam_cli.features.hardware import Hardware
from fecam_cli.records import Preprocessing
from fecam_cli.training import distributed
from fecam_cli.training.batches import Batches, Rows

log = logging.getLogger(__name__)

MOMENTUM = 0.9
STEPS_BETWEEN_CHECKS = 20  # reading the loss makes a GPU wait

State = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: int
    lr: float
    weight_decay: float
    batch_size: int  # over all processes
    seed: int

    def rate(self, epoch: int) -> float:
        return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def steps(self, samples: int, epoch: int) -> list[Rows]:
        """This process's rows for each step of an epoch."""
        order = np.random.default_rng([self.seed, epoch]).permutation(samples)
        batches = np.split(order, range(self.batch_size, samples, self.batch_size))
        rank, size = machine.rank(), machine.world_size()
        return [rows[rank::size] for rows in batches if len(rows) >= 2 * size]  # BatchNorm needs 2


class CosineClassifier(nn.Module):
    """A backbone under a head that gives one learned scale times the cosine to each class."""

    def __init__(
        self, backbone: nn.Module, preprocessing: Preprocessing, feature_dim: int, classes: int
    ) -> None:
        super().__init__()
        self.normalize = Normalize(preprocessing)
        self.backbone = backbone
        self.directions = nn.Parameter(
            torch.empty(classes, feature_dim).uniform_(-1, 1) / feature_dim**0.5
        )
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.backbone(self.normalize(pixels)).float()
        with torch.autocast(pixels.device.type, enabled=False):
            return self.scale * nnf.normalize(features) @ nnf.normalize(self.directions).T


class Trainer:
    def __init__(self, model: CosineClassifier, schedule: Schedule, hardware: Hardware) -> None:
        self.model = model.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.schedule, self.hardware = schedule, hardware
        self.optimizer = torch.optim.SGD(
            model.parameters(), schedule.lr, MOMENTUM, weight_decay=schedule.weight_decay
        )
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.half)
        self.steps = 0

    def weights(self) -> State:
        return {name: tensor.cpu().numpy() for name, tensor in self.model.state_dict().items()}

    def state(self) -> State:
        """The weights, and all else that a resumed run needs."""
        state = dict(self.weights())
        for name, parameter in self.model.named_parameters():
            if (momentum := self.optimizer.state[parameter].get("momentum_buffer")) is not None:
                state[f"momentum.{name}"] = momentum.cpu().numpy()
        if scaling := self.scaler.state_dict():
            state["loss_scaling"] = np.array([scaling["scale"], scaling["_growth_tracker"]])
        return state

    def restore(self, state: State, steps: int) -> None:
        self.steps = steps
        self.model.load_state_dict({key: torch.tensor(state[key]) for key in self.weights()})
        for name, parameter in self.model.named_parameters():
            if (saved := state.get(f"momentum.{name}")) is not None:
                momentum = torch.empty_like(parameter).copy_(torch.tensor(saved))
                self.optimizer.state[parameter]["momentum_buffer"] = momentum
        if self.scaler.is_enabled() and "loss_scaling" in state:
            scale, growth = state["loss_scaling"]
            saved_scaling = {"scale": float(scale), "_growth_tracker": int(growth)}
            self.scaler.load_state_dict(self.scaler.state_dict() | saved_scaling)

    def _autocast(self) -> torch.autocast:
        device, dtype = self.hardware.device, self.hardware.dtype
        return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)

    def _step(self, network: Callable[[Tensor], Tensor], pixels: Tensor, labels: Tensor) -> Tensor:
        seed = np.random.SeedSequence([self.schedule.seed, self.steps, machine.rank()])
        torch.manual_seed(int(seed.generate_state(1)[0]))  # for dropout, wherever the run resumes
        with self._autocast():
            loss = nnf.cross_entropy(network(pixels), labels)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.steps += 1
        return loss.detach()

    def _check(self, losses: list[Tensor], epoch: int) -> float:
        mean = float(torch.stack(losses).mean())
        if distributed.all_max(not math.isfinite(mean)):
            raise FecamError(
                f"the loss is no longer finite in epoch {epoch + 1}: start again with --force and "
                f"an --lr below {self.schedule.lr:g}, or with --no-amp"
            )
        return mean

    def train(self, batches: Batches, labels: Rows, save: Callable[[int], None]) -> None:
        """Train to the end of the schedule. `save` gets the number of whole epochs done."""
        if self.hardware.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        network = self.hardware.runner(distributed.data_parallel(self.model.train(), self.hardware))
        per_epoch = len(self.schedule.steps(len(labels), 0))

        for epoch in range(self.steps // per_epoch, self.schedule.epochs):
            self.optimizer.param_groups[0]["lr"] = self.schedule.rate(epoch)
            steps, start = self.schedule.steps(len(labels), epoch), self.steps % per_epoch
            images = batches(steps, start, [self.schedule.seed, epoch, machine.rank()])
            title = f"Epoch {epoch + 1}/{self.schedule.epochs}"
            began, losses, stop = time.monotonic(), [], 0
            done = start * self.schedule.batch_size
            # A signal waits for the end of the step: a state from within one could not be resumed.
            with (
                interrupts.deferred(),
                progress.track(title, len(labels), "images", done) as advance,
            ):
                for rows, pixels in zip(steps[start:], images, strict=True):
                    targets = self.hardware.receive(torch.from_numpy(labels[rows]))
                    losses.append(self._step(network, pixels, targets))
                    advance(len(rows) * machine.world_size())
                    if stop := distributed.all_max(interrupts.received() or 0):
                        break
                    if self.steps % STEPS_BETWEEN_CHECKS == 0:
                        self._check(losses[-STEPS_BETWEEN_CHECKS:], epoch)
                loss = self._check(losses, epoch)
                save(self.steps // per_epoch)
                if stop:
                    # Wait for the save, since torchrun kills the rest when one process exits.
                    distributed.all_max(0)
                    raise interrupts.Interrupted(stop)
            log.info("%s: loss %.3f, %.0f s", title, loss, time.monotonic() - began)

    @torch.no_grad()
    def predict(self, batches: Iterable[Pixels]) -> Rows:
        """The head's class for each image."""
        self.model.eval()
        with self._autocast():
            scores = [self.model(self.hardware.receive(torch.from_numpy(b))) for b in batches]
        return torch.cat(scores).argmax(dim=1).cpu().numpy()
