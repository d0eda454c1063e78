"""Networks with weights made elsewhere: by timm, on Hugging Face, or in a local file."""

import hashlib
import json
import logging
import pickle
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fecam_cli.backbones import architectures, hugging_face
from fecam_cli.errors import FecamError, UsageError, first_line, some
from fecam_cli.records import PAPER_VIT, PAPER_VIT_ALIAS, Network, Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

GOOGLE_VIT = "google/vit-base-patch16-224-in21k"
_MALFORMED = AttributeError, LookupError, RuntimeError, TypeError, ValueError


@dataclass(frozen=True)
class Backbone:
    module: nn.Module  # from normalized images to pooled features
    network: Network


class DownloadError(FecamError):
    """Weights are neither cached nor within reach."""


@contextmanager
def downloading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, FecamError):
            raise
        reason = textwrap.shorten(first_line(error), 160, placeholder=" …")
        raise DownloadError(
            f"cannot get the weights of {name} ({reason}). Check the name. "
            f"For a node with no network, run `fecam fetch --backbone {name}` on one that has a "
            "network and the same HF_HOME, or give local weights with --checkpoint"
        ) from error


def digest_weights(module: nn.Module) -> str:
    """Of the values alone, as a library may rename its layers between versions."""
    hashes = sorted(
        hashlib.sha256(tensor.detach().float().reshape(-1).numpy().data).digest()
        for tensor in module.parameters()
    )
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def load_state(module: nn.Module, state: Mapping[str, Tensor], origin: object, name: str) -> None:
    """Fill every layer. Keys beyond the layers, such as a head's, are ignored."""
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    unfit = [
        key
        for key, tensor in module.state_dict().items()
        if getattr(state.get(key), "shape", None) != tensor.shape and "num_batches" not in key
    ]
    if unfit:
        raise FecamError(
            f"{origin} does not hold weights for {name} ({some(unfit, 2)} missing or of another "
            "shape): name its architecture with --backbone"
        )
    module.load_state_dict(state, strict=False)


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


def _architecture_beside(path: Path) -> str:
    """timm's hub folders name the architecture in a config.json."""
    try:
        return str(json.loads(path.with_name("config.json").read_text())["architecture"])
    except (OSError, *_MALFORMED):
        raise UsageError(
            f"{path} does not say which network it is for: "
            f"give --backbone ARCHITECTURE --checkpoint {path}"
        ) from None


def _google_vit(settings: Settings) -> tuple[nn.Module, Preprocessing]:
    half = (0.5, 0.5, 0.5)
    own = Preprocessing(size=224, resize=224, squash=True, mean=half, std=half)
    preprocessing = architectures.adjusted(own, settings)
    norm = partial(nn.LayerNorm, eps=1e-12)
    module = architectures.build(PAPER_VIT, preprocessing.size, norm_layer=norm)
    with downloading(GOOGLE_VIT):
        state = hugging_face.vit_state_for_timm(GOOGLE_VIT, module)
    load_state(module, state, GOOGLE_VIT, PAPER_VIT)
    return module, preprocessing


def _timm(name: str, file: Path | None, settings: Settings) -> tuple[nn.Module, Preprocessing]:
    own = architectures.keeping_small_images_whole(architectures.timm_preprocessing(name))
    preprocessing = architectures.adjusted(own, settings)
    if file:
        module = architectures.build(name, preprocessing.size)
        load_state(module, _read_state(file), file, name)
        return module, preprocessing
    if not architectures.timm_config(name).has_weights:
        raise UsageError(
            f"timm has no weights for {name}: give some with --checkpoint, "
            f"or make them with `fecam train-base --backbone {name}`"
        )
    with downloading(name):
        return architectures.build(name, preprocessing.size, pretrained=True), preprocessing


def load_pretrained(name: str | None, file: Path | None, settings: Settings) -> Backbone:
    """Only the alias `vit_b16_in21k` is ever given other weights than it names."""
    if name is None:
        assert file is not None
        name = _architecture_beside(file)
    if name == PAPER_VIT_ALIAS:
        try:
            return load_pretrained(PAPER_VIT, file, settings)
        except DownloadError:
            stand_in = load_pretrained(GOOGLE_VIT, None, settings)
            log.warning(
                "the paper's weights, %s, cannot be downloaded. Using %s in their place, "
                "which scores about 2.6 points less on CIFAR-100",
                PAPER_VIT,
                GOOGLE_VIT,
            )
            return Backbone(stand_in.module, replace(stand_in.network, stands_in_for=PAPER_VIT))

    if file and (name == GOOGLE_VIT or name.startswith("hf:")):
        raise UsageError("--checkpoint is for timm architectures: give hf:FOLDER for local weights")
    if name == GOOGLE_VIT:
        module, preprocessing = _google_vit(settings)
    elif name.startswith("hf:"):
        with downloading(name):
            module, own = hugging_face.load(name.removeprefix("hf:"))
        own = architectures.keeping_small_images_whole(own)
        preprocessing = architectures.adjusted(own, settings)
    else:
        name = architectures.exact_name(name)
        module, preprocessing = _timm(name, file, settings)
    network = Network(
        name=name,
        file=str(file) if file else None,
        weights=digest_weights(module),
        preprocessing=preprocessing,
    )
    return Backbone(module, network)
