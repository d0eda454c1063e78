"""Loading the very network that a file was made with."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features.choice import Choice
from fecam_cli.records import STEM_POOLS, TRAINED, Network
from fecam_cli.run.contents import Contents
from fecam_cli.run.request import Request, differences
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import is_checkpoint

if TYPE_CHECKING:
    from fecam_cli.features.backbones.base import Backbone
    from fecam_cli.features.encoder import Encoder

log = logging.getLogger(__name__)


def require(network: Network | None) -> Network:
    if network is None:
        raise FecamError(
            "this classifier was fitted on imported features, so it has no backbone to read "
            "images with: use it on features through `fecam_cli.FeCAM.load`, or start from "
            "images in another --run-dir"
        )
    return network


def stem_setting(network: Network) -> Settings:
    """The `--stem-pool` that a network was given, by a flag or by default."""
    return Settings(stem_pool=STEM_POOLS.get(network.stem or ""))


def network_differences(
    recorded: Mapping[str, Any], network: Network, asked: Settings, backbone: str | None
) -> list[str]:
    """How the asked settings differ from a network's. `backbone` is another's name, if any."""
    same_layers = asked.layers == Settings(**network.settings).layers  # as numbers
    asked = replace(asked.only("network", "int8"), backbone=backbone, checkpoint=None)
    recorded = {**recorded, "draft": bool(network.preprocessing.draft), "int8": network.is_int8}
    return differences(recorded, (asked.without("layers") if same_layers else asked).given())


def find_weights(request: Request, network: Network) -> Choice:
    """The network's name and local weights, which may have moved since."""
    run, typed = request.run, request.flags.checkpoint and not request.in_pipeline
    # The weights that a training started from name its outcome, as they did on its command line.
    is_start = request.settings.checkpoint == network.training.get("checkpoint")
    typed = typed and not is_start
    if not network.file:
        if typed:
            raise UsageError(
                f"--checkpoint is for local weights, and this run is on {network.name}"
            )
        return Choice(network.name)
    named = [Path(file) for file in [request.settings.checkpoint] if file and not is_start]
    usual = [run.backbone] * (network.name == TRAINED) + [run.locate(Path(network.file))]
    for file in named if typed else usual + named:
        if (
            network.name == TRAINED
            and file in named
            and not (file.is_file() and is_checkpoint(file))
        ):
            continue
        if (choice := Choice(network.name, file)).weights == network.weights:
            return choice
    if typed:
        raise FecamError(
            f"{named[0]} is missing or holds another network's weights: "
            f"name those that were at {network.file}, or leave out --checkpoint"
        )
    with Contents(request) as held:
        if held.backbone_is_in_history:
            raise FecamError(
                "the backbone was retrained since this classifier was made: go back with "
                "`fecam undo`, or go on with `fecam run`"
            )
    raise FecamError(
        f"the weights that this classifier was made with are no longer at {network.file}: "
        "name that file with --checkpoint, or see `fecam status`"
    )


def reload_backbone(request: Request, network: Network) -> "Backbone":
    choice = find_weights(request, network)

    from fecam_cli.features.backbones import load_backbone

    backbone = load_backbone(replace(choice, recorded=network), Settings(**network.settings))
    if backbone.network.weights != network.weights:
        raise FecamError(
            f"the weights of {network.name} have changed since this run was made: restore the "
            "old ones to the Hugging Face cache, or start a new run"
        )
    if network.stands_in_for:
        log.info("Backbone: %s", network.describe())
    return backbone._replace(network=network)


def encoder_for(request: Request, network: Network | None) -> "Encoder":
    """An encoder whose features match those of a classifier."""
    backbone = reload_backbone(request, require(network))

    from fecam_cli.features.encoder import Encoder

    # Float32 stays float32; 16 bits stay 16 bits on hardware that has them.
    precision = Settings(amp=False if backbone.network.precision == "float32" else None)
    return Encoder(backbone, request.settings.over(precision))
