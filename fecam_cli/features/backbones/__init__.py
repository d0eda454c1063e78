"""The kinds of backbone. Each module says whether a name is its kind, and loads the network."""

import json
from dataclasses import replace
from pathlib import Path

from fecam_cli.errors import UsageError
from fecam_cli.features.backbones import hugging_face, onnx_file, paper_vit, timm_models, trained
from fecam_cli.features.backbones.base import Backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.layers import with_layers
from fecam_cli.settings import Settings

# The first that matches; timm takes any.
KINDS = (trained, onnx_file, paper_vit, hugging_face, timm_models)


def _architecture_beside(path: Path) -> str:
    """The architecture that a config.json names, as in timm's hub folders."""
    try:
        return str(json.loads(path.with_name("config.json").read_bytes())["architecture"])
    except (OSError, LookupError, TypeError, ValueError):
        raise UsageError(
            f"{path} does not say which network it is for: "
            f"give --backbone ARCHITECTURE --checkpoint {path}"
        ) from None


def load_backbone(choice: Choice, settings: Settings) -> Backbone:
    """The network with its weights, and its preprocessing as the settings change it."""
    name = choice.name or _architecture_beside(Path(str(choice.file)))
    kind = next(kind for kind in KINDS if kind.matches(name))
    backbone = kind.load(replace(choice, name=name), settings)
    network = replace(backbone.network, weights=choice.weights or backbone.network.weights)
    if settings.checkpoint_key and not network.key:
        raise UsageError(f"--checkpoint-key is for a file of several networks, and not for {name}")
    if settings.stem_pool and not network.stem:
        raise UsageError("--stem-pool is for a ResNet checkpoint with a 3x3 stem: leave it out")
    return with_layers(backbone._replace(network=network), settings.layers)
