"""One training from start to checkpoint: its images, its header and the saving."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from fecam_cli import machine
from fecam_cli.data.containers import reading_order
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.images import BrokenImageError
from fecam_cli.data.samples import Samples
from fecam_cli.errors import counted
from fecam_cli.features import adapters, architectures, embedding
from fecam_cli.features.architectures import Normalize
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.backbones.trained import updates_in
from fecam_cli.features.hardware import choose_hardware
from fecam_cli.features.layers import with_layers
from fecam_cli.features.shortcuts import drop_unread_tokens
from fecam_cli.records import GOOGLE_VIT, Task, digest
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import AdapterScores, CheckpointHeader, Tensors
from fecam_cli.training import adaptation, distributed
from fecam_cli.training.images import augmented_batches, readable, samples_of_task
from fecam_cli.training.networks import HEADS, Classifier, CosineHead
from fecam_cli.training.probing import Probe, enough_of
from fecam_cli.training.schedule import base_schedule
from fecam_cli.training.start import Start, starting_point
from fecam_cli.training.trainer import Trainer

log = logging.getLogger(__name__)

Checkpoint = tuple[CheckpointHeader, Tensors]


@contextmanager
def in_process_group(settings: Settings, lock: AbstractContextManager[None]) -> Iterator[None]:
    """Join torchrun's other processes. The first takes `lock` for all of them."""
    with (
        distributed.process_group(choose_hardware(settings)),
        lock if machine.rank() == 0 else nullcontext(),
    ):
        distributed.wait_for_all()
        yield
        distributed.wait_for_all()  # the others go on only once the checkpoint is there


@torch.no_grad()
def _head_accuracy(
    trainer: Trainer, dataset: Dataset, header: CheckpointHeader, settings: Settings
) -> float | None:
    """Return the percentage of the base task's test images that the trained head gets right."""
    test = samples_of_task(dataset.test, replace(header.trained_on, domain=None))
    test = test.take(reading_order(test.images_of()))
    lenient = replace(settings, skip_broken=True)  # `extract` names them; the weights come first
    size = max(1, trainer.schedule.batch_size // machine.world_size())
    model, hardware = trainer.model.eval(), trainer.hardware
    normalize = Normalize(header.preprocessing).to(hardware.device)
    answers: list[int] = []
    is_readable: list[bool] = []
    for batch in embedding.decode(test.images_of(), header.preprocessing, size, lenient):
        is_readable.extend(not fault for fault in batch.faults)
        with hardware.exact(), hardware.autocast():
            logits = model(normalize(hardware.receive(torch.from_numpy(batch.pixels))))
        answers += logits.argmax(dim=1).tolist()
    hits = np.equal(answers, test.labels)[is_readable]
    return 100 * float(np.mean(hits)) if len(hits) else None


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    dataset: Dataset
    task: Task
    samples: str  # digest of the task's training samples
    given: Settings  # the user's choices
    settings: Settings  # with those of the data and the tasks resolved
    output: Path
    begun: Checkpoint | None
    keep: Callable[[CheckpointHeader, Tensors], None]  # is given the state after each epoch
    validates: bool = True  # adapters must beat the frozen network; otherwise the caller judges

    def run(self) -> Checkpoint | None:
        """Train to the end. Return the finished checkpoint, in the first process only."""
        choose_hardware(self.settings)  # refuses a missing device before any download
        train = readable(samples_of_task(self.dataset.train, self.task), self.settings)
        torch.manual_seed(self.settings.seed_or_default)
        saved = self.begun[0] if self.begun else None
        start = starting_point(self.dataset, train.images_of(), self.settings, saved, self.output)
        if start.base:  # wrong layers are refused now, and not after the training
            with_layers(Backbone(start.module, start.base), self.settings.layers)
        handed_on = self.settings.only("layers") if self.settings.dataset else Settings()
        settings = start.settings.over(handed_on)
        header = saved or CheckpointHeader(
            given=self.given.given(),
            settings=settings.without("machine").over(settings.only("batch_size")).given(),
            dataset=self.dataset.name,
            samples=self.samples,
            trained_on=self.task,
            preprocessing=start.preprocessing,
            architecture=GOOGLE_VIT if start.base and start.base.name == GOOGLE_VIT else None,
            base=start.base,
        )
        header = replace(header, given=self.given.given(), weights="")  # they are yet to be trained
        if header.adapts and self.validates:
            finished = self._adapt(start, header, train)
        elif header.adapts:
            network = Backbone(start.module, header.adapts)
            probe = Probe.of(network, enough_of(train, in_all=0), start.settings)
            finished = self._train_adapters(start, header, train, probe)
        else:
            finished = self._train_all(start, header, train)
        return finished if machine.rank() == 0 else None

    def _train_all(self, start: Start, header: CheckpointHeader, train: Samples) -> Checkpoint:
        """Train all the weights, and score the head on the test images."""
        probe = None
        if header.base and not self.begun:
            probe = Probe.of(Backbone(start.module, header.base), train, start.settings)
        trainer, header = self._train(start, header, train, probe)
        if machine.rank() == 0:
            accuracy = _head_accuracy(trainer, self.dataset, header, start.settings)
            header = replace(header, head_accuracy=accuracy)
        return header, trainer.weights()

    def _adapt(self, start: Start, header: CheckpointHeader, base: Samples) -> Checkpoint:
        """Train adapters, and keep them only if they beat the frozen network in validation."""
        assert header.base is not None
        network, settings = Backbone(start.module, header.base), start.settings
        train, validation = adaptation.set_aside(self.dataset, base, settings.seed_or_default)
        reason = adaptation.too_little(base, validation)
        if reason:
            return _left_frozen(header, reason)
        # No result rests on a validation split, so its broken images are always passed over.
        validation = readable(validation, replace(settings, skip_broken=train is base))
        images = counted(len(validation), "image")
        log.info("Testing the network as it is, on %s that it will not train on", images)
        probe = Probe.of(network, train, settings)
        frozen = probe.accuracy(validation)
        if distributed.all_max(frozen == 100):
            return _left_frozen(
                header, f"it already gets all {images} right, which leaves no gain to show"
            )

        header, tensors = self._train_adapters(start, header, train, probe)
        if machine.rank() > 0:
            return header, {}
        log.info("Testing the adapted network on the same %s", images)
        adapters.merge(start.module.cpu(), updates_in(tensors))
        accuracy = Probe.of(network, train, settings).accuracy(validation)
        spared = list(map(digest, validation.ids_of())) if header.is_of_photos else []
        scores = AdapterScores(
            images=len(validation), frozen=frozen, adapted=accuracy, samples=spared
        )
        header = replace(header, validation=scores)
        outcome = f"{scores.adapted:.1f}% of {images} right, against {scores.frozen:.1f}% before"
        if scores.adapted <= scores.frozen:
            return _left_frozen(header, f"adapting gave no gain: {outcome}")
        log.info("Keeping the adapted network: %s", outcome)
        return header, tensors

    def _train_adapters(
        self, start: Start, header: CheckpointHeader, train: Samples, probe: Probe
    ) -> Checkpoint:
        """Train adapters for the network, and leave its own weights as they are."""
        size = start.preprocessing.size
        drop_unread_tokens(start.module)
        adapted = adapters.Adapted(start.module, torch.zeros(1, 3, size, size))
        trainer, header = self._train(start._replace(module=adapted), header, train, probe)
        return header, adaptation.weakened(trainer.weights(), len(train.by_class), len(train))

    def _train(
        self, start: Start, header: CheckpointHeader, train: Samples, probe: Probe | None
    ) -> tuple[Trainer, CheckpointHeader]:
        """Run the schedule to its end. A `probe` gives the head its start."""
        settings, hardware = start.settings, choose_hardware(start.settings)
        schedule = base_schedule(settings, is_pretrained=header.base is not None)
        schedule.check_size(len(train))
        width = architectures.measure_feature_dim(
            start.module, str(settings.backbone), int(settings.train_size or 0)
        )
        head = HEADS[settings.head or "cosine"](width, len(train.class_names))
        if probe:
            head.start_from(probe.means(train.class_names), probe.usual_length)
        model = Classifier(start.module, head)
        # A pretrained network keeps its BatchNorm statistics, which suit later classes as well.
        model.train(schedule.recipe == "scratch")
        if isinstance(head, CosineHead):
            head.scale.requires_grad_(schedule.recipe == "scratch")
        trainer = Trainer(
            model,
            lambda batch: cross_entropy(model(batch.images), batch.labels),
            schedule,
            hardware,
        )
        if self.begun:
            trainer.restore(self.begun[1], header.steps)
            log.info("Resuming after %s", counted(header.steps, "step"))

        def save(epochs: int, is_stopping: bool) -> None:
            if machine.rank() == 0:
                self.keep(replace(header, steps=trainer.steps, epochs=epochs), trainer.state())

        log.info(
            "%s %s on %s of %d classes",
            "Adapting" if header.adapts else "Training",
            *(settings.backbone, counted(len(train), "image"), len(train.class_names)),
        )
        log.debug("Training on %s, with %s", hardware, schedule)
        source = augmented_batches(train.images_of(), start.preprocessing, settings, hardware)
        try:
            # Adapting is also for people with photos, whose progress bar says enough.
            log_level = logging.DEBUG if header.adapts else logging.INFO
            trainer.train(source, train.labels, save, log_level)
        except BrokenImageError as error:
            raise embedding.refusal(error) from error
        return trainer, replace(header, steps=trainer.steps, epochs=schedule.epochs)


def _left_frozen(header: CheckpointHeader, reason: str) -> Checkpoint:
    """Return a checkpoint with no adapters, and tell the user why."""
    if machine.rank() == 0:
        log.warning("using the network without adapting it, as %s", reason)
    return replace(header, left_frozen=reason, trained_on=Task(classes=[])), {}
