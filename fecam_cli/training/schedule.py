"""How long a network trains, at what rate, and on which rows in each step."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fecam_cli import machine
from fecam_cli.errors import UsageError
from fecam_cli.settings import Settings
from fecam_cli.training.batches import Rows

WARM_UP = 0.15  # the share of the steps in which a pretrained network's rate rises


@dataclass(frozen=True, kw_only=True)
class Schedule:
    recipe: Literal["scratch", "tune", "adapt"]  # the paper's; all pretrained weights; adapters
    epochs: int
    lr: float
    weight_decay: float
    batch_size: int  # over all processes
    seed: int
    optimizer: str = "sgd"
    # The shares of the schedule after which the rate is divided by 10. None makes it a cosine.
    milestones: tuple[float, ...] | None = None

    def rate(self, step: int, per_epoch: int) -> float:
        """Return the learning rate of a step. A pretrained network's cosine has a warm-up."""
        done = (step + 0.5) / (per_epoch * self.epochs)
        if self.milestones is not None:
            return self.lr * 0.1 ** sum(done > share for share in self.milestones)
        if self.recipe == "scratch":
            return self.lr * (1 + math.cos(math.pi * (step // per_epoch) / self.epochs)) / 2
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

    def check_size(self, samples: int) -> None:
        """Refuse a training on so many images, if it would have no step."""
        if min(self.batch_size, samples) < 2 * machine.world_size():
            remedy = "raise --batch-size" if samples > self.batch_size else "make the tasks larger"
            raise UsageError("each process needs 2 images per step", remedy)


def base_schedule(settings: Settings, is_pretrained: bool) -> Schedule:
    """Return the schedule of the base task, from settings whose defaults are filled in."""
    values = settings.given("epochs", "lr", "weight_decay", "batch_size", "seed")
    if settings.adapt:
        return Schedule(recipe="adapt", optimizer="adamw", **values)
    return Schedule(recipe="tune" if is_pretrained else "scratch", **values)
