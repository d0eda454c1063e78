"""The training loop: a backbone under a cosine head, on a cosine schedule."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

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
WARM_UP = 0.15  # the share of the steps in which a pretrained network's rate rises
HEAD_SCALE = 20.0  # of a head that starts from the class means
MAX_GRADIENT = 1.0  # the norm to which it is cut, when a whole pretrained network is tuned
STEPS_BETWEEN_CHECKS = 20  # reading the loss makes a GPU wait
# The name in a saved state of each tensor that an optimizer keeps for a parameter.
STORED_AS = {
    "momentum_buffer": "momentum",
    "exp_avg": "mean",
    "exp_avg_sq": "square",
    "step": "step",
}

State = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    recipe: Literal["scratch", "tune", "adapt"]  # the paper's; all pretrained weights; adapters
    epochs: int
    lr: float
    weight_decay: float
    batch_size: int  # over all processes
    seed: int

    def rate(self, step: int, per_epoch: int) -> float:
        """Return the learning rate of a step: a cosine, after a warm-up if pretrained."""
        if self.recipe == "scratch":
            return self.lr * (1 + math.cos(math.pi * (step // per_epoch) / self.epochs)) / 2
        done = (step + 0.5) / (per_epoch * self.epochs)
        if done < WARM_UP:
            return self.lr * done / WARM_UP
        return self.lr * (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2

    def steps(self, samples: int, epoch: int) -> list[Rows]:
        """Return this process's rows for each step of an epoch."""
        order = np.random.default_rng([self.seed, epoch]).permutation(samples)
        batches = np.split(order, range(self.batch_size, samples, self.batch_size))
        if self.recipe != "scratch":  # with few steps in all, one on a handful of images would tell
            batches = np.array_split(order, max(1, samples // self.batch_size))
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

    @torch.no_grad()
    def start_from(self, means: NDArray[Any]) -> None:
        """Make the head classify from the first step: a random one would wreck good features."""
        self.directions.copy_(nnf.normalize(torch.from_numpy(means)))
        self.scale.fill_(HEAD_SCALE)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.backbone(self.normalize(pixels)).float()
        with torch.autocast(pixels.device.type, enabled=False):
            return self.scale * nnf.normalize(features) @ nnf.normalize(self.directions).T


class Trainer:
    def __init__(self, model: CosineClassifier, schedule: Schedule, hardware: Hardware) -> None:
        self.model = model.to(hardware.device, memory_format=hardware.memory_format)  # type: ignore[call-overload]
        self.schedule, self.hardware = schedule, hardware
        model.scale.requires_grad_(schedule.recipe == "scratch")
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        parameters, decay = list(self.trained.values()), schedule.weight_decay
        self.optimizer = (
            torch.optim.AdamW(parameters, schedule.lr, weight_decay=decay)
            if schedule.recipe == "adapt"
            else torch.optim.SGD(parameters, schedule.lr, MOMENTUM, weight_decay=decay)
        )
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.half)
        self.steps = 0

    def weights(self) -> State:
        """Return the model's tensors, less those of a frozen network under adapters."""
        tensors = self.model.state_dict().items()
        return {k: t.cpu().numpy() for k, t in tensors if not k.startswith("backbone.frozen.")}

    def state(self) -> State:
        """Return the weights, and all else that a resumed run needs."""
        state = dict(self.weights())
        for name, parameter in self.trained.items():
            for kind, tensor in self.optimizer.state[parameter].items():
                state[f"{STORED_AS[kind]}.{name}"] = tensor.cpu().numpy()
        scaling = self.scaler.state_dict()
        if scaling:
            state["loss_scaling"] = np.array([scaling["scale"], scaling["_growth_tracker"]])
        return state

    def restore(self, state: State, steps: int) -> None:
        """Go on from what `state` returned after so many steps."""
        self.steps = steps
        weights = {key: torch.tensor(state[key]) for key in self.weights()}
        self.model.load_state_dict(weights, strict=False)
        for (name, parameter), (kind, prefix) in product(self.trained.items(), STORED_AS.items()):
            saved = state.get(f"{prefix}.{name}")
            if saved is not None:
                place = torch.empty(()) if kind == "step" else torch.empty_like(parameter)
                self.optimizer.state[parameter][kind] = place.copy_(torch.tensor(saved))
        if self.scaler.is_enabled() and "loss_scaling" in state:
            scale, growth = state["loss_scaling"]
            saved_scaling = {"scale": float(scale), "_growth_tracker": int(growth)}
            self.scaler.load_state_dict(self.scaler.state_dict() | saved_scaling)

    def _autocast(self) -> torch.autocast:
        device, dtype = self.hardware.device, self.hardware.dtype
        return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)

    def _step(self, network: Callable[[Tensor], Tensor], pixels: Tensor, labels: Tensor) -> Tensor:
        """Take one optimizer step on a batch, and return its loss."""
        seed = np.random.SeedSequence([self.schedule.seed, self.steps, machine.rank()])
        torch.manual_seed(int(seed.generate_state(1)[0]))  # for dropout, wherever the run resumes
        self.optimizer.zero_grad()
        with self.hardware.exact():
            with self._autocast():
                loss = nnf.cross_entropy(network(pixels), labels)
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
            raise FecamError(
                f"the loss is no longer finite in epoch {epoch + 1}",
                f"start again with --force and an --lr below {self.schedule.lr:g}, or with "
                "--no-amp",
            )
        return mean

    def train(self, batches: Batches, labels: Rows, save: Callable[[int], None]) -> None:
        """Train to the end of the schedule. `save` gets the number of whole epochs done."""
        if self.hardware.is_cuda:
            torch.backends.cudnn.benchmark = True
        # A pretrained network keeps its BatchNorm statistics, which suit later classes as well.
        self.model.train(self.schedule.recipe == "scratch")
        network = self.hardware.runner(distributed.data_parallel(self.model, self.hardware))
        epochs, per_epoch = self.schedule.epochs, len(self.schedule.steps(len(labels), 0))
        with progress.track("Training", epochs * per_epoch, "steps", self.steps) as advance:
            for epoch in range(self.steps // per_epoch, epochs):
                began = time.monotonic()
                # A signal waits for the end of a step, as a state from within one cannot resume.
                with interrupts.deferred():
                    loss, stop = self._epoch(network, batches, labels, epoch, advance)
                    save(self.steps // per_epoch)
                    if stop:
                        # Wait for the save, since torchrun kills the rest when one process exits.
                        distributed.all_max(0)
                        raise interrupts.Interrupted(stop)
                seconds = time.monotonic() - began
                # Adapting is also for people with photos, whose progress bar says enough.
                level = logging.DEBUG if self.schedule.recipe == "adapt" else logging.INFO
                log.log(level, "Epoch %d/%d: loss %.3f, %.0f s", epoch + 1, epochs, loss, seconds)

    def _epoch(
        self,
        network: Callable[[Tensor], Tensor],
        batches: Batches,
        labels: Rows,
        epoch: int,
        advance: Callable[[int], None],
    ) -> tuple[float, int]:
        """Run what is left of an epoch. Return its mean loss, and any signal that cut it short."""
        steps = self.schedule.steps(len(labels), epoch)
        start, losses, stop = self.steps % len(steps), [], 0
        images = batches(steps, start, [self.schedule.seed, epoch, machine.rank()])
        for rows, pixels in zip(steps[start:], images, strict=True):
            self.optimizer.param_groups[0]["lr"] = self.schedule.rate(self.steps, len(steps))
            targets = self.hardware.receive(torch.from_numpy(labels[rows]))
            losses.append(self._step(network, pixels, targets))
            advance(1)
            stop = distributed.all_max(interrupts.received() or 0)
            if stop:
                break
            if self.steps % STEPS_BETWEEN_CHECKS == 0:
                self._checked_mean(losses[-STEPS_BETWEEN_CHECKS:], epoch)
        return self._checked_mean(losses, epoch), stop

    @torch.no_grad()
    def predict(self, batches: Iterable[Pixels]) -> Rows:
        """Return the head's class for each image."""
        self.model.eval()
        with self.hardware.exact(), self._autocast():
            scores = [self.model(self.hardware.receive(torch.from_numpy(b))) for b in batches]
        return torch.cat(scores).argmax(dim=1).cpu().numpy()
