"""timm's architectures, with their own weights or those in a local file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features import architectures
from fecam_cli.features.backbones.base import Backbone, downloading, load_state
from fecam_cli.settings import Settings

_MALFORMED = AttributeError, LookupError, RuntimeError, TypeError, ValueError


def _read_state(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state: Any = torch.load(path, map_location="cpu", weights_only=True)
        for wrapper in ("state_dict", "model"):
            state = state.get(wrapper, state)
        return dict(state)
    except (SafetensorError, pickle.UnpicklingError, EOFError, *_MALFORMED) as error:
        raise FecamError(
            f"{path} is damaged, or holds more than plain tensors and is unsafe to load: "
            "save the state dict alone, with torch.save or as .safetensors"
        ) from error


def matches(name: str) -> bool:
    return True


def load(name: str, file: Path | None, settings: Settings) -> Backbone:
    name = architectures.exact_name(name)
    own = architectures.keeping_small_images_whole(architectures.timm_preprocessing(name))
    preprocessing = architectures.adjusted(own, settings)
    if file:
        module = architectures.build(name, preprocessing.size)
        load_state(module, _read_state(file), file, name)
        return Backbone.of(name, module, preprocessing, file)
    if not architectures.timm_config(name).has_weights:
        raise UsageError(
            f"timm has no weights for {name}: give some with --checkpoint, "
            f"or make them with `fecam train-base --backbone {name}`"
        )
    with downloading(name):
        module = architectures.build(name, preprocessing.size, pretrained=True)
    return Backbone.of(name, module, preprocessing)
