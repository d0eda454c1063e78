"""The paper's ViT-B/16 under its alias, and Google's original weights for it."""

import logging
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone, refuse_local_weights
from fecam_cli.features.backbones import timm_models
from fecam_cli.features.backbones.hub import DownloadError, from_hub, revision_of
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
    """Return a transformers ViT's weights under the names of timm's `module`."""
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


def _load_googles(choice: Choice, settings: Settings) -> Backbone:
    """Load Google's original weights into timm's ViT, which needs no transformers."""
    pinned = choice.revision_of(GOOGLE_VIT)

    def fetch(cached: bool) -> str:
        return hf_hub_download(
            GOOGLE_VIT, "model.safetensors", revision=pinned, local_files_only=cached
        )

    half = (0.5, 0.5, 0.5)
    own = Preprocessing(size=224, resize=224, squash=True, mean=half, std=half)
    preprocessing = architectures.adjusted(own, settings)
    file = from_hub(GOOGLE_VIT, fetch, pinned)
    module = architectures.build(GOOGLE_VIT, preprocessing.size, weight_init="skip")
    load_state(module, _state_for_timm(file, module), GOOGLE_VIT, PAPER_VIT)
    return Backbone.of(GOOGLE_VIT, module, preprocessing, revision=revision_of(file))


def load(choice: Choice, settings: Settings) -> Backbone:
    """Load the paper's weights, or Google's if they are named or the run is on them already."""
    if choice.name == GOOGLE_VIT:
        refuse_local_weights(choice.file)
        return _load_googles(choice, settings)
    earlier = choice.earlier
    if earlier and earlier.stands_in_for and not choice.file:
        log.warning(
            "this run was made on %s, and goes on with it. For the paper's weights, give "
            "--backbone %s",
            GOOGLE_VIT,
            PAPER_VIT,
        )
        backbone = _load_googles(choice, settings)
        return backbone._replace(network=replace(backbone.network, stands_in_for=PAPER_VIT))
    try:
        return timm_models.load(replace(choice, name=PAPER_VIT), settings)
    except DownloadError as error:
        if not (error.is_transient or error.is_gated or error.revision):
            error.remedy = (
                f"choose another network, such as the similar --backbone {GOOGLE_VIT}, whose "
                "results are not the paper's. Or give a copy of these weights with --checkpoint, "
                f"or run `fecam fetch --backbone {PAPER_VIT_ALIAS}` on a machine that reaches "
                "them and has the same HF_HOME"
            )
        raise
