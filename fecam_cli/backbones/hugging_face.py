"""Hugging Face vision models: any through transformers, and the original ViT without it."""

from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from fecam_cli.errors import FecamError, MissingExtraError
from fecam_cli.records import Preprocessing

_BICUBIC = 3  # Pillow's number for it
_VIT_LAYERS = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def vit_state_for_timm(repository: str, module: Any) -> dict[str, Tensor]:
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


def load(name: str) -> tuple[nn.Module, Preprocessing]:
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
