"""The state of the trained backbone."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.records import TRAINED, Task, digest
from fecam_cli.run.protocol import plan_as_typed
from fecam_cli.run.request import Record, Recorded
from fecam_cli.run.stages import Verdict
from fecam_cli.run.stages.images import DEFAULT_DATASET, ImageStage
from fecam_cli.settings import Settings, differences
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.files import DamagedFileError

if TYPE_CHECKING:
    from fecam_cli.run.plan import Plan

GROUPS = ("data", "tasks", "network", "training", "batch_size", "amp")


class BaseTask(NamedTuple):
    task: Task
    samples: str  # digest of its training samples
    settings: Settings  # of the data and the tasks, with their defaults filled in


class TrainBase(ImageStage):
    name = "train-base"

    @property
    def output(self) -> Path:
        return self.run.backbone

    @property
    def damage(self) -> DamagedFileError | None:
        return self.held.damage.get(self.run.training) or super().damage

    @property
    def header(self) -> CheckpointHeader | None:
        return self.held.training or self.held.backbone

    @property
    def _record(self) -> Recorded | None:
        """The checkpoint's header, or else what the later stages know of it or of the data."""
        if self.header or not (later := self.plan.extract.record):
            return self.header
        network = later.source.network
        values = network and network.training
        groups = ["data", "tasks", *["network"] * bool(self.request.settings.adapt)]
        values = values or Settings.recorded(later.settings).given(*groups)
        return self.held.moved(Record(values, values))

    @cached_property
    def settings(self) -> Settings:
        request = self.request
        if request.in_pipeline and request.flags.backbone == TRAINED:
            request = request.with_flags(backbone=None)
        return request.resolve(*GROUPS, earlier=self._record)

    @property
    def _is_of_photos(self) -> bool:
        """Whether `add` made the checkpoint, and no data set is named for another."""
        header = self.header
        return bool(header and header.adapts and not self.settings.dataset)

    @property
    def wanted(self) -> bool:
        """Whether `run` trains: if the settings say so, or the run is on its own backbone."""
        from fecam_cli.data.builtin import builtin_name

        settings, extract = self.request.settings, self.plan.extract
        if settings.trains is False or extract.is_input or extract.is_unused:
            return False
        if settings.trains or settings.upper_bound or extract.choice.file == self.output:
            return True
        named = settings.backbone or settings.checkpoint or extract.record
        return not named and builtin_name(extract.dataset_name or "") == DEFAULT_DATASET

    def summary(self) -> str | None:
        if header := self.held.training:
            return f"{header.epochs} of {header.settings['epochs']} epochs are done"
        return self.held.backbone.describe() if self.held.backbone else None

    def base_task(self, dataset: Dataset) -> BaseTask:
        train = dataset.train
        tasks, resolved = plan_as_typed(self.request, train, self.settings)
        task = Task(classes=list(train.by_class)) if self.settings.upper_bound else tasks[0]
        task = task.without(self.held.forgotten_among(train.class_names))
        if len(task.classes) < (1 if self.settings.adapt else 2):
            raise FecamError(
                "training needs at least 2 base classes: raise --init-cls, or skip train-base "
                "and extract with a pretrained --backbone"
            )
        rows = np.concatenate([train.rows(task, name) for name in task.classes])
        samples = digest(dataset.name, task.classes, train.ids_of(rows))
        return BaseTask(task, samples, dataset.settings.over(resolved))

    def _changes(self, header: CheckpointHeader) -> list[str]:
        """How the settings differ from a checkpoint's. Later tasks do not touch the backbone."""
        recorded = header.settings | header.given | {"draft": bool(header.preprocessing.draft)}
        asked = self.settings.without("increment", "shots", "amp", "layers")
        found = differences(recorded, asked.given())
        # Hours of training are not made stale by a few more images, and outlive their deletion.
        if not (found or self.held.training) or self._is_of_photos or not self.data_at_hand:
            return found
        if self.base_task(self.data_at_hand).samples != header.samples:
            return found or ["the base task's images have changed"]
        # The same samples, so the data set has only moved or is named in another way.
        return differences(recorded, asked.given("network", "training", "batch_size", "seed"))

    @property
    def _stranded(self) -> str | None:
        """The added images that only this backbone can go with."""
        network = self.held.stats and self.held.stats.source.network
        if not (network and network.trained_on and self.held.added):
            return None
        elsewhere = not self.output.exists() and self.run.locate(Path(str(network.file))).exists()
        return None if elsewhere else f"the network of the images added to {some(self.held.added)}"

    def judge(self) -> Verdict:
        header = self.header
        changes = self._changes(header) if header else []
        losses = ["the trained backbone"] * bool(self.held.backbone) + [self._stranded]
        losses += ["the unfinished training"] * bool(self.held.training and changes)
        state = "unfinished" if self.held.training else "current" if header else "missing"
        if changes or not header:
            state = "unused" if not self.wanted else "stale" if header else "missing"
        verdict = Verdict(
            state, changes, bool(changes), ", and ".join(filter(None, losses)) or None
        )
        if self.request.settings.epochs == 0:
            error = UsageError("--epochs is 0, so there is nothing to train: raise it")
            return replace(verdict, state="unused", obstacle=error)
        if self._is_of_photos and self.held.training and self.held.stats:
            error = UsageError(
                "the run's classes do not fit new adapters: choose another --run-dir"
            )
            return Verdict("unused", obstacle=error)
        if self._is_of_photos and (state != "current" or self.request.redo):
            error = UsageError("only `add` knows the photos: run the same `add --adapt` again")
            return replace(verdict, obstacle=error)
        if not (header or self.damage or self.request.force) and self._stranded:
            raise FecamError(
                f"{self.output} is missing, and is {self._stranded}: restore it from a copy. "
                "With --force another is trained, which they may not fit"
            )
        self._check_layers(state)
        if state in ("unfinished", "missing") or self.damage or self.request.redo:
            self.check_data()
            if self.data_at_hand:
                self.base_task(self.data_at_hand)
        return verdict

    def _check_layers(self, state: str) -> None:
        """Refuse `--layers` where it is too late for a new checkpoint to hand them on."""
        settled = self.plan.extract.record or (self.header if state != "stale" else None)
        typed = self.request.flags.given("layers")
        if settled and not self.request.in_pipeline and differences(settled.settings, typed):
            self.request.refuse(typed, "training does not depend on it: give it to `fecam extract`")

    def repair(self, error: DamagedFileError) -> str | None:
        return None if self.verdict.obstacle or self._stranded else f"`{self.line(True)}`"


class AdaptOnPhotos(TrainBase):
    """The same stage for a run's first `add`, all of whose images are the base task."""

    wanted, _is_of_photos = True, False

    def __init__(self, plan: "Plan", photos: Samples) -> None:
        super().__init__(plan)
        self.photos = Dataset(
            name="photos", settings=Settings(), train=photos, test=photos.take(np.empty(0, int))
        )

    @property
    def dataset_name(self) -> str:
        return self.photos.name

    def _open(self, download: bool) -> Dataset:
        return self.photos

    def fetch_data(self) -> Dataset:
        return self.photos

    def check_data(self) -> None:
        """`add` has checked its flags against the photos."""

    def _check_layers(self, state: str) -> None:
        """`add` takes them from its own flags."""

    def base_task(self, dataset: Dataset) -> BaseTask:
        train, seed = dataset.train, Settings(seed=self.settings.seed_or_default)
        samples = digest(train.class_names, train.ids_of(), train.labels.tolist())
        return BaseTask(Task(classes=train.class_names), samples, seed)

    def _changes(self, header: CheckpointHeader) -> list[str]:
        others = header.samples != self.base_task(self.photos).samples
        return super()._changes(header) or ["it is of other images"] * others

    def advice(self) -> str:
        return "leave out --adapt to use it as it is, or choose another --run-dir"
