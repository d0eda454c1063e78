"""Whether a ViT's feature is its class token or the mean of its patches, from its checkpoint.

Both networks may have the very same tensors, so a file does not always tell.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fecam_cli.errors import FecamError
from fecam_cli.features.local_files import config_beside
from fecam_cli.records import MEAN, TOKEN

# The names under which timm, MAE and BEiT save their choice, and what its values mean.
_SETTINGS = ("global_pool", "gp", "use_mean_pooling")
_MEANINGS = {"avg": MEAN, "True": MEAN, "token": TOKEN, "False": TOKEN}


def has_a_choice(module: nn.Module) -> bool:
    """Return whether a module is a plain ViT that reads its class token, as it need not."""
    return type(module) is VisionTransformer and module.global_pool == TOKEN


def _stated(values: Mapping[str, Any], file: Path, architecture: str) -> set[str]:
    """Return the poolings that are named in a checkpoint's settings, or in timm's config.json."""
    found = {
        str(value)
        for key, value in values.items()
        if key.rpartition(".")[2] in _SETTINGS and isinstance(value, str | bool)
    }
    config = config_beside(file)
    if not found and config.get("architecture") == architecture and config.get("global_pool"):
        found = {str(config["global_pool"])}
    unknown = found - _MEANINGS.keys() - {""}  # timm's "" leaves the pooling to other code
    if unknown:
        raise FecamError(
            f"{file} was trained with the pooling '{min(unknown)}', which fecam does not have",
            "export the network to ONNX, or take another with --pooling token or --pooling mean",
        )
    return {_MEANINGS[each] for each in found if each}


def pooling_in(
    state: Mapping[str, Any], values: Mapping[str, Any], file: Path, architecture: str
) -> str | None:
    """Return the pooling of the ViT with the tensors `state`, if its checkpoint tells.

    `values` has everything in that checkpoint, by its dotted path.
    """
    if "cls_token" not in state:
        return MEAN
    stated = _stated(values, file, architecture)
    if len(stated) == 1:
        return stated.pop()
    if "fc_norm.weight" in state:  # the norm after a mean, in timm and in a fine-tuned MAE
        return None if "norm.weight" in state else MEAN
    took_timms_default = values.get("args.gp", "") is None
    # DINO and its kin train the class token, and that is what is read of a masked autoencoder.
    is_self_supervised = "mask_token" in state or any(k.startswith("teacher.") for k in values)
    return TOKEN if (took_timms_default or is_self_supervised) and not stated else None


def timm_options(pooling: str | None, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with which timm builds a ViT of this pooling for the tensors `state`."""
    has_norm_after = "fc_norm.weight" in state
    if pooling == MEAN:
        return {
            "global_pool": "avg",
            "fc_norm": has_norm_after,
            "class_token": "cls_token" in state,
        }
    return {"fc_norm": True} if has_norm_after and "norm.weight" not in state else {}
