"""Hugging Face vision models, named `hf:NAME`, through transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fecam_cli.errors import FecamError, MissingExtraError
from fecam_cli.features import architectures
from fecam_cli.features.backbones.base import Backbone, downloading
from fecam_cli.records import Preprocessing
from fecam_cli.settings import Settings

_BICUBIC = 3  # Pillow's number for it


class Pooled(nn.Module):
    """A transformers model's pooled output, or its class token where it has none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    def side(size: Any) -> int:
        return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]

    resize = size = side(config["size"])
    squash = not isinstance(config["size"], int) and not config["size"].get("shortest_edge")
    if config.get("do_center_crop") and config.get("crop_size"):
        size = side(config["crop_size"])
    elif config.get("crop_pct") and size < 384:  # ConvNeXt's processor crops only below 384
        resize = int(size / config["crop_pct"])
    normalized = config.get("do_normalize", True)
    return Preprocessing(
        size=size,
        resize=max(size, resize),
        squash=squash,
        interpolation="bicubic" if config.get("resample") == _BICUBIC else "bilinear",
        mean=tuple(config["image_mean"]) if normalized else (0.0, 0.0, 0.0),
        std=tuple(config["image_std"]) if normalized else (1.0, 1.0, 1.0),
    )


def matches(name: str) -> bool:
    return name.startswith("hf:")


def load(name: str, file: Path | None, settings: Settings) -> Backbone:
    with downloading(name, file):
        module, own = _from_transformers(name.removeprefix("hf:"))
    own = architectures.keeping_small_images_whole(own)
    return Backbone.of(name, module, architectures.adjusted(own, settings))


def _from_transformers(name: str) -> tuple[nn.Module, Preprocessing]:
    try:
        import transformers
    except ImportError:
        raise MissingExtraError(f"The backbone hf:{name}", "hf") from None

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    model = getattr(model, "vision_model", model)  # CLIP and its kin also have a text tower
    if any(not key.startswith("pooler.") for key in report["missing_keys"]):
        raise FecamError(f"hf:{name} lacks weights for some of its layers: choose another model")
    if getattr(getattr(model, "pooler", None), "dense", None) is not None:
        model.pooler = None  # a ViT's tanh layer is untrained or task-bound: take the class token
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return Pooled(model), _preprocessing(processor.to_dict())
