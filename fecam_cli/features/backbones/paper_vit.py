"""The paper's ViT-B/16 under its alias, and Google's original weights, which stand in for it."""

import logging
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fecam_cli.features import architectures
from fecam_cli.features.backbones import timm_models
from fecam_cli.features.backbones.base import Backbone, refuse_local_weights
from fecam_cli.features.backbones.hub import DownloadError, from_hub
from fecam_cli.features.checkpoints import load_state
from fecam_cli.features.choice import Choice
from fecam_cli.records import GOOGLE_VIT, PAPER_VIT, PAPER_VIT_ALIAS, Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

_VIT_LAYERS = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def _state_for_timm(file: str, module: Any) -> dict[str, Tensor]:
    """A transformers ViT's weights, under the names of timm's `module`."""
    theirs = load_file(file)
    positions = theirs["embeddings.position_embeddings"]
    state = {
        "cls_token": theirs["embeddings.cls_token"],
        "pos_embed": resample_abs_pos_embed(positions, list(module.patch_embed.grid_size)),
    }
    for kind in ("weight", "bias"):
        state[f"patch_embed.proj.{kind}"] = theirs[f"embeddings.patch_embeddings.projection.{kind}"]
        state[f"norm.{kind}"] = theirs[f"layernorm.{kind}"]
        for index in range(len(module.blocks)):
            layer = f"encoder.layer.{index}"
            parts = [f"{layer}.attention.attention.{p}.{kind}" for p in ("query", "key", "value")]
            state[f"blocks.{index}.attn.qkv.{kind}"] = torch.cat([theirs[key] for key in parts])
            for ours, name in _VIT_LAYERS.items():
                state[f"blocks.{index}.{ours}.{kind}"] = theirs[f"{layer}.{name}.{kind}"]
    return state


def matches(name: str) -> bool:
    return name in (PAPER_VIT_ALIAS, GOOGLE_VIT)


def _googles(settings: Settings, download: bool = True) -> Backbone:
    def fetch(cached: bool) -> str:
        return hf_hub_download(GOOGLE_VIT, "model.safetensors", local_files_only=cached)

    half = (0.5, 0.5, 0.5)
    own = Preprocessing(size=224, resize=224, squash=True, mean=half, std=half)
    how, file = architectures.adjusted(own, settings), from_hub(GOOGLE_VIT, fetch, download)
    module = architectures.build(GOOGLE_VIT, how.size)
    load_state(module, _state_for_timm(file, module), GOOGLE_VIT, PAPER_VIT)
    return Backbone.of(GOOGLE_VIT, module, how)


def load(choice: Choice, settings: Settings) -> Backbone:
    if choice.name == GOOGLE_VIT:
        refuse_local_weights(choice.file)
        return _googles(settings)
    try:  # the alias is the only name that is ever given other weights than it names
        return timm_models.load(replace(choice, name=PAPER_VIT), settings)
    except DownloadError as error:
        # A fault that may pass must not decide a run's weights. A node with no network, though,
        # has only what `fetch` could get.
        if not (error.is_refusal or error.is_unreachable):
            raise
        try:
            stand_in = _googles(settings, download=error.is_refusal)
        except DownloadError:
            raise error from None
    log.warning(
        "the paper's weights, %s, cannot be downloaded. Using %s in their place, "
        "so results are not comparable with the paper's",
        PAPER_VIT,
        GOOGLE_VIT,
    )
    return stand_in._replace(network=replace(stand_in.network, stands_in_for=PAPER_VIT))
