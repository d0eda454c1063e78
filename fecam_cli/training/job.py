"""One training from start to checkpoint: the recipe's defaults, the images and the saving."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fecam_cli import machine
from fecam_cli.data.containers import reading_order, spooled
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.images import BrokenImageError, open_image, random_crop
from fecam_cli.data.samples import ImageSource, Indices, Pixels, Samples
from fecam_cli.errors import FecamError, UsageError, counted
from fecam_cli.features import architectures, embedding
from fecam_cli.features.backbones import load_backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.hardware import Hardware, choose_hardware
from fecam_cli.records import GOOGLE_VIT, TRAINED, Preprocessing, Task
from fecam_cli.settings import PIXEL_NORMS, Settings
from fecam_cli.store.checkpoint import CheckpointHeader, Tensors
from fecam_cli.training import batches, distributed
from fecam_cli.training.trainer import CosineClassifier, Schedule, Trainer

log = logging.getLogger(__name__)

PAPER = Settings(backbone="resnet18", epochs=200, lr=0.1, weight_decay=5e-4, batch_size=128)
# A mirrored digit is no digit, and at 8 pixels 16 bits save nothing.
DIGITS = Settings(epochs=2, batch_size=64, augment="shift", amp=False)
LARGE_INPUT = 224
MAX_RESIDENT_BYTES = 8 << 30

Images = list[ImageSource]


@contextmanager
def joined(settings: Settings, lock: AbstractContextManager[None]) -> Iterator[None]:
    """Join torchrun's other processes. The first takes `lock` for all of them."""
    with (
        distributed.process_group(choose_hardware(settings)),
        lock if machine.rank() == 0 else nullcontext(),
    ):
        distributed.all_max(0)
        yield
        distributed.all_max(0)  # the others go on only once the checkpoint is there


def _select(samples: Samples, task: Task) -> tuple[Images, Indices]:
    rows = [samples.rows(task, name) for name in task.classes]
    labels = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
    return samples.images_of(np.concatenate(rows)), labels


def _without_broken(images: Images, labels: Indices, settings: Settings) -> tuple[Images, Indices]:
    thumbnail = Preprocessing(size=4, resize=4)
    faults = [f for b in embedding.decode(images, thumbnail, 256, settings) for f in b.faults]
    embedding.list_skipped(faults)
    whole = [row for row, fault in enumerate(faults) if not fault]
    return [images[row] for row in whole], labels[whole]


def _from_scratch(
    name: str, dataset: Dataset, example: ImageSource, settings: Settings
) -> Preprocessing:
    """The preprocessing of a new network. Small squares keep their size; others are ImageNet's."""
    width, height = open_image(example).size
    side = width if width == height <= architectures.SMALL_IMAGE else LARGE_INPUT
    if not name.startswith("resnet"):
        side = max(side, 32)  # most other architectures halve their input five times
    is_cifar = dataset.builtin and dataset.name.startswith("cifar")
    mean, std = PIXEL_NORMS["cifar" if is_cifar else "imagenet"]
    resize = round(side / 0.875) if side == LARGE_INPUT else side
    own = Preprocessing(size=side, resize=resize, mean=mean, std=std)
    return architectures.adjusted(architectures.keeping_small_images_whole(own), settings)


def _build(
    name: str, dataset: Dataset, example: ImageSource, settings: Settings
) -> tuple[nn.Module, str, Preprocessing, Settings]:
    """The network to start from, its exact name, and the settings with all defaults filled in."""
    if name == TRAINED or name.startswith("hf:") or Path(name).is_file():
        raise UsageError(
            f"train-base trains timm architectures, not '{name}': name one with --backbone, "
            "and any weights to start from with --checkpoint"
        )
    has_tag = "." in architectures.resolve_alias(name) or name == GOOGLE_VIT
    pretrained = has_tag if settings.pretrained is None else settings.pretrained
    if pretrained or settings.checkpoint:
        file = Path(settings.checkpoint) if settings.checkpoint else None
        module, network, _ = load_backbone(Choice(name, file), settings)
        name, preprocessing, stem = network.name, network.preprocessing, network.stem or "standard"
        if settings.stem not in (None, stem):
            raise UsageError(f"pretrained weights do not fit --stem {settings.stem}: leave it out")
    else:
        preprocessing = _from_scratch(name, dataset, example, settings)
        plain_resnet = name.startswith("resnet") and name.removeprefix("resnet").isdecimal()
        stem = architectures.paper_stem(preprocessing.size) if plain_resnet else "standard"
        module = architectures.build(name, preprocessing.size, stem := settings.stem or stem)
    defaults = Settings(
        pretrained=pretrained,
        stem=stem,
        img_size=preprocessing.size,
        train_size=preprocessing.size,
        augment="cifar" if preprocessing.size <= architectures.MAX_UNPOOLED else "imagenet",
    )
    return module, name, preprocessing, settings.over(defaults)


def _batches(
    images: Images, preprocessing: Preprocessing, settings: Settings, hardware: Hardware
) -> batches.Batches:
    size = settings.train_size or preprocessing.size
    if settings.augment == "imagenet":
        return batches.streamed(
            lambda row, rng: random_crop(images[row], size, rng, preprocessing.levels),
            embedding.workers(settings),
            hardware,
        )
    side = max(size, preprocessing.resize if settings.resize else preprocessing.size)
    if len(images) * side * side * 3 > MAX_RESIDENT_BYTES:
        raise UsageError(
            f"--augment {settings.augment} keeps all images on the device, and {len(images):,} "
            f"of {side} pixels are too many: use --augment imagenet, or lower --img-size"
        )
    decoded = embedding.decode(
        images, replace(preprocessing, size=side, resize=side), 256, settings
    )
    pixels = np.concatenate([batch.pixels for batch in decoded])
    return batches.resident(pixels, str(settings.augment), size, hardware)


def _head_accuracy(
    trainer: Trainer, dataset: Dataset, header: CheckpointHeader, settings: Settings
) -> float | None:
    images, labels = _select(dataset.test, replace(header.trained_on, domain=None))
    order = reading_order(images)
    images, labels = [images[row] for row in order], labels[order]
    lenient = replace(settings, skip_broken=True)  # `extract` names them; the weights come first
    whole: list[bool] = []

    def pixels() -> Iterator[Pixels]:
        size = max(1, trainer.schedule.batch_size // machine.world_size())
        for batch in embedding.decode(images, header.preprocessing, size, lenient):
            whole.extend(not fault for fault in batch.faults)
            yield batch.pixels

    hits = (trainer.predict(pixels()) == labels)[whole] if images else []
    return 100 * float(np.mean(hits)) if len(hits) else None


def train_backbone(
    dataset: Dataset,
    base: Task,
    samples: str,
    given: Settings,
    settings: Settings,
    begun: tuple[CheckpointHeader, Tensors] | None,
    keep: Callable[[CheckpointHeader, Tensors], None],
) -> tuple[CheckpointHeader, Tensors] | None:
    """The finished checkpoint, in the first process. `keep` is given the state after each epoch."""
    is_digits = dataset.builtin and dataset.name == "digits"
    settings = settings.over(DIGITS.over(PAPER) if is_digits else PAPER)
    hardware = choose_hardware(settings)
    images, labels = _select(dataset.train, base)
    images = spooled(images)
    if settings.skip_broken:
        images, labels = _without_broken(images, labels, settings)
    if not images:
        raise FecamError("none of the base task's images can be read: check the files")

    torch.manual_seed(settings.seed_or_default)
    name = (begun and begun[0].architecture) or str(settings.backbone)
    module, name, preprocessing, settings = _build(name, dataset, images[0], settings)
    preprocessing = begun[0].preprocessing if begun else preprocessing
    values = settings.given()
    schedule = Schedule(**{key: values[key] for key in Schedule.__annotations__})
    if min(schedule.batch_size, len(images)) < 2 * machine.world_size():
        raise UsageError("each process needs 2 images per step: raise --batch-size")
    feature_dim = architectures.measure_feature_dim(
        module, values["backbone"], values["train_size"]
    )
    model = CosineClassifier(module, preprocessing, feature_dim, len(base.classes))
    trainer = Trainer(model, schedule, hardware)
    header = CheckpointHeader(
        given=given.given(),
        settings=settings.without("machine").given() | {"batch_size": schedule.batch_size},
        dataset=dataset.name,
        samples=samples,
        trained_on=base,
        preprocessing=preprocessing,
        architecture=name if name == GOOGLE_VIT else None,
    )
    if begun:
        saved, state = begun
        trainer.restore(state, saved.steps)
        log.info("Resuming after %s", counted(saved.steps, "step"))

    def save(epochs: int) -> None:
        if machine.rank() == 0:
            keep(replace(header, steps=trainer.steps, epochs=epochs), trainer.state())

    log.info(
        "Training %s on %s of %d classes, on %s",
        settings.backbone,
        counted(len(images), "image"),
        len(base.classes),
        hardware,
    )
    try:
        trainer.train(_batches(images, preprocessing, settings, hardware), labels, save)
    except BrokenImageError as error:
        raise embedding.refusal(error) from error
    if machine.rank() > 0:
        return None
    accuracy = _head_accuracy(trainer, dataset, header, settings)
    done = replace(header, steps=trainer.steps, epochs=schedule.epochs, head_accuracy=accuracy)
    return done, trainer.weights()
