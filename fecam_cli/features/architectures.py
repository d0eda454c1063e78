"""timm architectures without their heads, and the preprocessing that each expects."""

import difflib
import re
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from fecam_cli.errors import FecamError, UsageError, first_line, some
from fecam_cli.features.cifar_resnet import CIFAR_RESNETS, CifarResNet
from fecam_cli.features.local_files import check_is_no_adapter, config_beside
from fecam_cli.limits import check_feature_dim
from fecam_cli.records import GOOGLE_VIT, HUGGING_FACE, PAPER_VIT, PAPER_VIT_ALIAS, Preprocessing
from fecam_cli.settings import Settings, pixel_norm

SMALL_IMAGE = 128  # square images up to this side have no margin worth cropping
MAX_UNPOOLED = 64  # the paper's stem has no max-pool up to this side


def resolve_alias(name: str) -> str:
    """Return the timm name for fecam's own alias, or for an older name that papers use."""
    if name == PAPER_VIT_ALIAS:
        return PAPER_VIT
    return timm.models.get_deprecated_models().get(name) or name


def paper_stem(size: int) -> str:
    """Return the stem that the paper gives a ResNet for images of this side."""
    return "small" if size <= MAX_UNPOOLED else "small-pool"


def _refuse_name_without_prefix(name: str) -> None:
    """Raise if a name that timm does not know is a model's folder, or a name on the hub."""
    folder, repository = Path(name), re.sub(r"^(hf[-_]hub:|https://huggingface\.co/)", "", name)
    if folder.is_dir():
        check_is_no_adapter(folder)
        weights = folder / "model.safetensors"
        is_timms = weights.is_file() and "architecture" in config_beside(weights)
        meant = str(weights) if is_timms else HUGGING_FACE + name
        raise UsageError(f"{name} is a folder", f"give --backbone {shlex.quote(meant)}")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository):
        owner, _, model = repository.partition("/")
        meant = model if owner == "timm" else HUGGING_FACE + repository
        raise UsageError(
            f"there is no backbone called '{name}'",
            f"for that model on the Hugging Face hub, give --backbone {meant}",
        )


def timm_config(name: str) -> Any:
    """Return timm's configuration for a name, which may end in a weights tag."""
    name = resolve_alias(name)
    with suppress(RuntimeError):  # a known architecture with an unknown tag
        config = timm.models.get_pretrained_cfg(name)
        if config:
            return config
    if name in CIFAR_RESNETS:
        raise UsageError(
            f"{name} has no pretrained weights, and cannot start from a file of weights",
            f"train it with `fecam train-base --backbone {name}`",
        )
    _refuse_name_without_prefix(name)
    known = [PAPER_VIT_ALIAS, *timm.list_models(), *timm.list_pretrained()]
    close = difflib.get_close_matches(name, known, n=3)
    opening = f"did you mean {some(close)}? Give" if close else "give"
    raise UsageError(
        f"there is no backbone called '{name}'",
        f"{opening} a timm name, vit_b16_in21k, hf:NAME or a weights file",
    )


def exact_name(name: str) -> str:
    """Return the name with the weights tag that timm would choose for it."""
    config = timm_config(name)
    return f"{config.architecture}.{config.tag}" if config.tag else config.architecture


def build(
    name: str, size: int, stem: str = "standard", pretrained: bool = False, **options: Any
) -> nn.Module:
    """Build a timm network from images of side `size` to pooled features, with no head."""
    if name in CIFAR_RESNETS:
        if stem != "standard":
            raise UsageError(f"{name} has a small stem already", "leave out --stem")
        return CifarResNet(CIFAR_RESNETS[name])
    if name == GOOGLE_VIT:
        name, options["norm_layer"] = PAPER_VIT, partial(nn.LayerNorm, eps=1e-12)
    name = resolve_alias(name)
    config = timm_config(name)
    if config.fixed_input_size and (size, size) != tuple(config.input_size[1:]):
        options["img_size"] = size
    if stem != "standard":
        options["zero_init_last"] = False  # as in the paper's ResNet
    unfit = UsageError(f"--stem {stem} is for plain ResNets, not {name}", "use --stem standard")
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except TypeError as error:
        raise unfit if stem != "standard" else _wrong_size(name, size, error) from error
    if stem != "standard":
        if not isinstance(model, ResNet):
            raise unfit
        first = nn.Conv2d(3, len(model.get_parameter("bn1.weight")), 3, padding=1, bias=False)
        nn.init.kaiming_normal_(first.weight, mode="fan_out", nonlinearity="relu")
        model.set_submodule("conv1", first)
        if stem == "small":
            model.set_submodule("maxpool", nn.Identity())
    return model


def _wrong_size(name: str, size: int, error: Exception) -> FecamError:
    return FecamError(
        f"{name} cannot take images of {size} pixels ({first_line(error)})", "change --img-size"
    )


def checked_features(model: nn.Module, name: str, images: Tensor) -> Tensor:
    """Return a network's features (N, D) of normalized images, or raise why it gives none."""
    try:
        with torch.no_grad():
            features: Tensor = model.eval()(images)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise _wrong_size(name, images.shape[-1], error) from error
    if features.ndim != 2:
        raise FecamError(
            f"{name} does not pool its output into a vector", "choose another backbone"
        )
    check_feature_dim(features.shape[1], name)
    return features


def measure_feature_dim(model: nn.Module, name: str, size: int) -> int:
    """Return the length of a network's output, which `num_features` does not always give."""
    return int(checked_features(model, name, torch.zeros(1, 3, size, size)).shape[1])


def timm_preprocessing(name: str, settings: Settings) -> Preprocessing:
    """Return the preprocessing that timm gives for a network."""
    config = timm_config(name)
    height, size = config.input_size[1:]
    if height != size and not settings.img_size:
        raise UsageError(
            f"{name} is made for images of {height} x {size} pixels, and fecam gives a network "
            "squares",
            "choose another backbone, or a side with --img-size",
        )
    return Preprocessing(
        size=size,
        resize=int(size / config.crop_pct),
        squash=config.crop_mode == "squash",
        pad=config.crop_mode == "border" or None,
        interpolation=config.interpolation,
        mean=tuple(config.mean),
        std=tuple(config.std),
    )


def adjusted(own: Preprocessing, settings: Settings) -> Preprocessing:
    """Return a backbone's `own` preprocessing with the changes that the settings ask for."""
    size = settings.img_size or own.size
    chosen = replace(
        own,
        size=size,
        resize=round(own.resize * size / own.size),
        interpolation=settings.interpolation or own.interpolation,
        levels=settings.levels or own.levels,
        draft=None if settings.draft is False else True,
    )
    if settings.pixel_norm:
        mean, std = pixel_norm(settings.pixel_norm)
        chosen = replace(chosen, mean=mean, std=std)
    if settings.resize:
        side, squash, _ = settings.resize.partition("x")
        if int(side) < size:
            raise UsageError(
                f"--resize {settings.resize} is smaller than the network's input of {size}",
                "raise it, or lower --img-size",
            )
        chosen = replace(chosen, resize=int(side), squash=bool(squash), whole_up_to=0, pad=None)
    return chosen


def keeping_small_images_whole(own: Preprocessing) -> Preprocessing:
    """Return a preprocessing that resizes small squares without cropping them."""
    return replace(own, whole_up_to=SMALL_IMAGE)


class Normalize(nn.Module):
    """From pixels in 0..255, shaped (N, height, width, 3), to a network's channels-last input."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.bgr = preprocessing.bgr
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        side = pixels.shape[2]  # whole rows are several times as quick as three channels at a time
        rows = (pixels.flatten(2).float() - self.mean.repeat(side)).div_(self.std.repeat(side))
        images = rows.unflatten(2, (side, 3))
        images = (images.flip(3) if self.bgr else images).permute(0, 3, 1, 2)
        return images.contiguous() if images.is_mps else images  # see `Hardware.memory_format`
