"""The paper's ViT-B/16 under its alias, and Google's original weights, which stand in for it."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from fecam_cli.features import architectures
from fecam_cli.features.backbones import timm_models
from fecam_cli.features.backbones.base import Backbone, DownloadError, downloading, load_state
from fecam_cli.records import PAPER_VIT, PAPER_VIT_ALIAS, Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

GOOGLE_VIT = "google/vit-base-patch16-224-in21k"
_VIT_LAYERS = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def _state_for_timm(repository: str, module: Any) -> dict[str, Tensor]:
    """A transformers ViT's weights, under the names of timm's `module`."""
    theirs = load_file(hf_hub_download(repository, "model.safetensors"))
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


def load(name: str, file: Path | None, settings: Settings) -> Backbone:
    if name == PAPER_VIT_ALIAS:  # the only name that is ever given other weights than it names
        try:
            return timm_models.load(PAPER_VIT, file, settings)
        except DownloadError:
            module, network = load(GOOGLE_VIT, None, settings)
            log.warning(
                "the paper's weights, %s, cannot be downloaded. Using %s in their place, "
                "so results are not comparable with the paper's",
                PAPER_VIT,
                GOOGLE_VIT,
            )
            return Backbone(module, replace(network, stands_in_for=PAPER_VIT))
    half = (0.5, 0.5, 0.5)
    own = Preprocessing(size=224, resize=224, squash=True, mean=half, std=half)
    preprocessing = architectures.adjusted(own, settings)
    norm = partial(nn.LayerNorm, eps=1e-12)
    module = architectures.build(PAPER_VIT, preprocessing.size, norm_layer=norm)
    with downloading(name, file):
        load_state(module, _state_for_timm(name, module), name, PAPER_VIT)
    return Backbone.of(name, module, preprocessing)
