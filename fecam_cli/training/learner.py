"""What a method that trains the network on every task is: a `Learner`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from fecam_cli.errors import FecamError, some
from fecam_cli.training.batches import Rows
from fecam_cli.training.current_task import CurrentTask
from fecam_cli.training.networks import Classifier, LinearHead
from fecam_cli.training.trainer import Batch, Loss


def distillation(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return KD: the cross-entropy from softmax(teacher / T) to softmax(logits / T)."""
    return nnf.cross_entropy(logits / temperature, (teacher_logits / temperature).softmax(dim=1))


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One stretch of training within a task. What it leaves as None is the learner's own."""

    learns: Sequence[nn.Module | nn.Parameter]  # all else is frozen, and in evaluation mode
    loss: Loss | None = None
    rows: Rows | None = None  # by default the task's, with any exemplars
    epochs: int | None = None
    lr: float | None = None
    weight_decay: float | None = None
    milestones: tuple[float, ...] | None = None


class Learner(nn.Module):
    """A method that trains the network on every task. A subclass overrides what is its own.

    For each task the loop sets `task` and `previous`, and calls `grow` and `begin`. It trains each
    of `phases`, chooses the `exemplars`, calls `finish`, and tests `scores`.

    Class attributes that are numbers, text or tuples are the method's settings. A row of a
    comparison may change them, as in `lwf(weight=5)`. Those whose names end in `epochs`, `lr`,
    `batch_size` or `weight_decay` are stated for the paper's base training, and are scaled with it.

    To resume, the loop calls `grow` for each task so far and loads `state_dict`. So only `grow`
    may add modules, and all else that is learned must be a tensor, which becomes a buffer.
    """

    # The schedule of each task after the first.
    epochs: int = 170
    lr: float = 0.1
    weight_decay: float = 2e-4
    batch_size: int = 128
    optimizer: str = "sgd"  # with a momentum of 0.9; or "adam" or "adamw"
    # The shares of the schedule after which the rate is divided by 10. None makes it a cosine.
    milestones: tuple[float, ...] | None = (80 / 170, 120 / 170)

    # "shared" takes the checkpoint of `train-base`, and "own" trains the first task like the
    # others. "frozen" does too, on a backbone that has been trained already and that never learns.
    FIRST_TASK: Literal["shared", "own", "frozen"] = "shared"
    KEEPS_EXEMPLARS = False
    NEEDS_PREVIOUS = True
    TAKES_DOMAINS = False  # it copes with tasks whose classes are known already
    DERIVED: tuple[str, ...] = ()  # plain attributes that each task makes anew, so need no saving

    network: Classifier
    previous: Classifier  # a frozen copy of `network` as the last task left it
    feature_dim: int  # of the backbone that it was built with
    task: CurrentTask
    exemplars: Rows  # those that are kept from this task on; they are known in `finish`

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if hasattr(type(self), name):
                raise FecamError(
                    f"'{name}' is set on the class {type(self).__name__}, so it is a setting and "
                    "cannot hold a tensor",
                    "remove that line, or move it into `__init__`",
                )
            vars(self).pop(name, None)  # such as a None that stood in for it
            self.register_buffer(name, value.detach())
        else:
            super().__setattr__(name, value)

    def build(self, backbone: nn.Module, feature_dim: int) -> None:
        """Make `network`, with a head for no classes. Raise if the backbone does not suit."""
        self.feature_dim = feature_dim
        self.network = Classifier(backbone, LinearHead(feature_dim, 0))

    def grow(self) -> None:
        """Add the modules that the task needs, without looking at any image."""
        self.network.head = self.network.head.widened(self.task.classes)

    def begin(self) -> None:
        """Prepare for the task's training, with its images. A shared first task has none."""

    def phases(self) -> Iterable[Phase]:
        """Yield each stretch of training, as the one before has ended. This changes nothing."""
        owners = {name.partition(".")[0] for name, _ in self.named_parameters()}
        if added := sorted(owners - {"network", "previous"}):
            raise FecamError(
                f"{type(self).__name__} has added {some(added)}, and does not say what learns",
                f"give it `def phases(self): yield Phase(learns=[self.network, self.{added[0]}])`, "
                "and leave out of that list what is to stay frozen",
            )
        yield Phase(learns=[self.network])

    def later_phases(self) -> Iterable[Phase]:
        """Yield the stretches that follow `phases`, and that follow a shared first task too."""
        return ()

    def loss(self, batch: Batch) -> Tensor:
        """Run the network on a batch, and return the loss."""
        return nnf.cross_entropy(self.network(batch.images), batch.labels)

    def finish(self) -> None:
        """Keep what later tasks need, and delete the modules that only training needed."""

    def scores(self, images: Tensor) -> Tensor:
        """Return a score (images, classes) for each known class. The highest wins."""
        return self.network(images)

    def extend(self, name: str, values: Sequence[Tensor]) -> None:
        """Add a value for each of the task's classes to the buffer with this name."""
        earlier = [getattr(self, name)] if self.task.number else []
        setattr(self, name, torch.cat([*earlier, torch.stack(list(values))]))

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy among the classes of this task alone.

        For a task of one class that would always be 0, so it is then among all classes.
        """
        first = self.task.first if self.task.classes - self.task.first > 1 else 0
        return nnf.cross_entropy(logits[:, first:], batch.labels - first)

    def distillation_loss(self, logits: Tensor, batch: Batch, temperature: float = 2.0) -> Tensor:
        """Return KD from the last task's network, over the old classes."""
        return distillation(logits[:, : self.task.old], self.previous(batch.images), temperature)
