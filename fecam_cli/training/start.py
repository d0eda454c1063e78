"""The network that a training starts from, and the defaults that suit it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.images import open_image
from fecam_cli.data.levels import check_levels
from fecam_cli.data.samples import ImageSource
from fecam_cli.errors import UsageError
from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.backbones import load_backbone, load_pretrained
from fecam_cli.features.choice import Choice, choose_backbone
from fecam_cli.features.cifar_resnet import CIFAR_RESNETS
from fecam_cli.records import GOOGLE_VIT, HUGGING_FACE, ONNX, TRAINED, Network, Preprocessing
from fecam_cli.settings import PIXEL_NORMS, Settings
from fecam_cli.store.checkpoint import CheckpointHeader

PAPER = Settings(backbone="resnet18", epochs=200, lr=0.1, weight_decay=5e-4, batch_size=128)
# A mirrored digit is no digit, and at 8 pixels 16 bits save nothing.
DIGITS = Settings(epochs=2, batch_size=64, augment="shift", amp=False)
PRETRAINED = Settings(weight_decay=5e-4, batch_size=32, augment="mild")
ADAPTING = Settings(lr=0.001, weight_decay=0)
# Rates for tuning all weights. Transformers bear far less than networks with BatchNorm do.
WITH_BATCH_NORM, WITHOUT_BATCH_NORM = Settings(lr=0.003), Settings(lr=0.0003)
# A pretrained network takes this many epochs, unless they would show it fewer or more images.
EPOCHS, FEWEST_SHOWN, MOST_SHOWN = 4, 1500, 32_000
LARGE_INPUT = 224


class Start(NamedTuple):
    module: nn.Module
    preprocessing: Preprocessing
    settings: Settings  # with all defaults filled in
    base: Network | None = None  # if it is pretrained


def _from_scratch(name: str, dataset: Dataset, example: ImageSource, settings: Settings) -> Start:
    """Return a new network. Small squares keep their size; others are prepared as ImageNet's."""
    width, height = open_image(example).size
    side = width if width == height <= architectures.SMALL_IMAGE else LARGE_INPUT
    if not name.startswith("resnet"):
        side = max(side, 32)  # most other architectures halve their input five times
    is_cifar = dataset.builtin and dataset.name.startswith("cifar")
    mean, std = PIXEL_NORMS["cifar" if is_cifar else "imagenet"]
    resize = round(side / 0.875) if side == LARGE_INPUT else side
    own = Preprocessing(size=side, resize=resize, mean=mean, std=std)
    how = architectures.adjusted(architectures.keeping_small_images_whole(own), settings)

    plain_resnet = name.startswith("resnet") and name.removeprefix("resnet").isdecimal()
    plain_resnet &= name not in CIFAR_RESNETS
    stem = settings.stem or (architectures.paper_stem(how.size) if plain_resnet else "standard")
    augment = "cifar" if how.size <= architectures.MAX_UNPOOLED else "imagenet"
    is_digits = dataset.builtin and dataset.name == "digits"
    defaults = Settings(pretrained=False, stem=stem, augment=augment).over(PAPER)
    settings = settings.over(DIGITS.over(defaults) if is_digits else defaults)
    return Start(architectures.build(name, how.size, stem), how, settings)


def _from_pretrained(backbone: Backbone, choice: Choice, images: int, settings: Settings) -> Start:
    """Return the start from loaded weights, with the defaults that suit so many images."""
    module, base = backbone.module, backbone.network
    stem = base.stem or "standard"
    if settings.stem not in (None, stem):
        raise UsageError(f"pretrained weights do not fit --stem {settings.stem}", "leave it out")
    shown = min(max(EPOCHS * images, FEWEST_SHOWN), MOST_SHOWN)
    defaults = Settings(
        backbone=base.training.get("backbone", base.name) if choice.file else choice.name,
        pretrained=not choice.file,
        stem=stem,
        epochs=min(math.ceil(shown / images), 5 * EPOCHS),
    )
    if settings.adapt:
        rates = ADAPTING
    elif any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()):
        rates = WITH_BATCH_NORM
    else:
        rates = WITHOUT_BATCH_NORM
    settings = settings.over(defaults).over(rates).over(PRETRAINED)
    return Start(module, base.preprocessing, settings, base)


def _choose(settings: Settings, output: Path) -> Choice:
    """Return the weights or the architecture to start from, or raise why they cannot be trained."""
    if not settings.adapt:
        name = settings.backbone or str(PAPER.backbone)
        if name == TRAINED or name.startswith(HUGGING_FACE) or Path(name).is_file():
            raise UsageError(
                f"train-base trains all of a timm architecture, and not of '{name}'",
                "add --adapt, or name one with --backbone, and any weights to start from with "
                "--checkpoint",
            )
        checkpoint = choose_backbone(settings, output).checkpoint
        if checkpoint and checkpoint.adapts:
            raise UsageError(
                f"{settings.checkpoint} holds only adapters", "add --adapt, or name other weights"
            )
        return Choice(name, Path(settings.checkpoint) if settings.checkpoint else None)
    choice = choose_backbone(settings, output)
    if choice.name == ONNX:
        raise UsageError("an ONNX file cannot be trained", "leave out --adapt")
    if settings.pretrained is False and not choice.file:
        raise UsageError("--adapt is for pretrained weights", "leave out --no-pretrained")
    if choice.file and choice.file.resolve() == output.resolve():
        raise UsageError(
            "the adapters would replace the weights that they belong to",
            f"name a pretrained --backbone, or give --checkpoint {output} in another --run-dir",
        )
    if choice.file and not choice.file.is_file():
        raise UsageError(f"there is no weights file {choice.file}", "check the path")
    return choice


def starts_pretrained(settings: Settings) -> bool:
    """Return whether the settings name weights, and not only an architecture."""
    name = settings.backbone or ""
    if settings.checkpoint or name.startswith(HUGGING_FACE) or Path(name).is_file():
        return True
    if settings.pretrained is not None:
        return settings.pretrained
    return bool(settings.adapt) or "." in architectures.resolve_alias(name) or name == GOOGLE_VIT


def starting_point(
    dataset: Dataset,
    images: list[ImageSource],
    settings: Settings,
    begun: CheckpointHeader | None,
    output: Path,
) -> Start:
    """Return the network to train on these images. A `begun` training keeps its choices."""
    settings = settings.without("layers")  # it trains the last
    if begun:
        settings = settings.over(
            Settings.recorded(begun.settings).without("data", "protocol", "layers")
        )
    choice = _choose(settings, output)
    name = (begun and begun.architecture) or choice.name or ""
    if choice.file or starts_pretrained(replace(settings, backbone=name or None)):
        if begun and begun.base:
            backbone = load_pretrained(begun.base, output)._replace(network=begun.base)
        else:
            backbone = load_backbone(replace(choice, name=name or None), settings)
        start = _from_pretrained(backbone, choice, len(images), settings)
    else:
        start = _from_scratch(name, dataset, images[0], settings)
    if not begun:
        check_levels(images, start.preprocessing.levels)
    how = begun.preprocessing if begun else start.preprocessing
    sizes = Settings(img_size=how.size, train_size=how.size)
    return start._replace(preprocessing=how, settings=start.settings.over(sizes))
