"""The kinds of backbone. Each module says whether a name is its kind, and loads the network."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone, count_parameters
from fecam_cli.features.backbones import hugging_face, onnx_file, paper_vit, timm_models, trained
from fecam_cli.features.backbones.hub import DownloadError
from fecam_cli.features.choice import Choice, find_base
from fecam_cli.features.layers import with_layers
from fecam_cli.features.local_files import check_is_no_adapter, config_beside
from fecam_cli.features.probe import probe_image, summarize
from fecam_cli.records import ONNX, TRAINED, Network
from fecam_cli.settings import Settings

# Of pretrained networks. The first that matches loads it, and timm takes any name.
KINDS = (onnx_file, paper_vit, hugging_face, timm_models)


def load_backbone(choice: Choice, settings: Settings) -> Backbone:
    """Load a network with its weights, and its preprocessing as the settings change it.

    If the choice has a `recorded` network, this raises unless the loaded one proves to be that.
    """
    if choice.file:
        check_is_no_adapter(choice.file)
    name = choice.name or _architecture_beside(Path(str(choice.file)))
    backbone = _load_at_any_revision(replace(choice, name=name), settings)
    network = replace(
        backbone.network,
        weights=choice.weights or backbone.network.weights,
        files=choice.files,
        architecture=backbone.network.architecture or backbone.network.name,
        parameters=count_parameters(backbone.module) or None,
    )
    recorded = choice.recorded
    if recorded and recorded.preprocessing.size == network.preprocessing.size:
        network = replace(network, preprocessing=recorded.preprocessing)
    if settings.checkpoint_key and not network.key:
        raise UsageError(
            f"--checkpoint-key is for a file of several networks, and not for {name}",
            "leave it out",
        )
    if settings.stem_pool and not network.stem:
        raise UsageError("--stem-pool is for a ResNet checkpoint with a 3x3 stem", "leave it out")
    _check_pooling(backbone.module, network, settings)
    backbone = _with_probe(with_layers(backbone._replace(network=network), settings.layers))
    if recorded:
        _check_is_recorded(backbone.network, recorded)
    return backbone


def load_pretrained(base: Network, checkpoint: Path, size: int | None = None) -> Backbone:
    """Load the network that a checkpoint's training started from, for images of side `size`."""
    settings = Settings(img_size=size).over(Settings(**base.settings))
    return load_backbone(find_base(base, checkpoint), settings)


def _check_pooling(module: nn.Module, network: Network, settings: Settings) -> None:
    """Refuse a `--pooling` that the loaded network has not taken."""
    if settings.pooling is None or network.name == ONNX:  # an ONNX file checks it for itself
        return
    if settings.pooling != (network.pooling or getattr(module, "global_pool", None)):
        raise UsageError(
            f"--pooling is for a ViT's checkpoint or ONNX file, and not for {network.describe()}",
            "leave it out",
        )


def _architecture_beside(path: Path) -> str:
    """Return the architecture that a config.json beside `path` names, as in timm's hub folders."""
    config = config_beside(path)
    if "architecture" in config:
        return str(config["architecture"])
    if "model_type" in config:
        raise UsageError(
            f"{path} is a part of a Hugging Face model", f"give --backbone hf:{path.parent}"
        )
    raise UsageError(
        f"{path} does not say which network it is for",
        f"give --backbone ARCHITECTURE --checkpoint {path}",
    )


def _load_at_any_revision(choice: Choice, settings: Settings) -> Backbone:
    """Load the run's revision, or else the newest one if that has the same tensors.

    A mirror, or the cache of a node with no network, may have only the newest.
    """
    if choice.name == TRAINED:
        return trained.load(choice, settings, load_pretrained)
    kind = next(kind for kind in KINDS if kind.matches(str(choice.name)))
    known = choice.recorded or choice.earlier
    try:
        return kind.load(choice, settings)
    except DownloadError as error:
        if not (known and error.revision):
            raise
        unpinned = replace(known, revision=None)
        recorded = unpinned if choice.recorded else None
        with suppress(DownloadError):
            newest = kind.load(replace(choice, recorded=recorded, earlier=unpinned), settings)
            if newest.network.tensors == known.tensors:
                return newest
        raise


def _with_probe(backbone: Backbone) -> Backbone:
    """Return the backbone with the probe image's features in its record."""
    network = backbone.network
    pixels = torch.from_numpy(probe_image(network.preprocessing.size))
    images = architectures.Normalize(network.preprocessing)(pixels)
    features = architectures.checked_features(backbone.module, network.name, images).numpy()
    if not np.isfinite(features).all():
        raise FecamError(
            f"the network {network.name} gives numbers that are not finite", "try other weights"
        )
    network = replace(network, probe=summarize(features))
    return backbone._replace(network=network, feature_dim=features.shape[1])


def _check_is_recorded(loaded: Network, recorded: Network) -> None:
    """Raise unless the loaded network is the recorded one."""
    if loaded.preprocessing.size == recorded.preprocessing.size:
        is_same = recorded.is_same_as(replace(loaded, precision=recorded.precision))
    else:  # an adapter's base at another size, which the probe of the adapted network covers
        is_same = recorded.tensors in (None, loaded.tensors)
    if is_same:
        return
    if loaded.files:
        remedy = "restore its files and the versions of timm and transformers that it was made with"
    else:
        remedy = "restore the old ones to the Hugging Face cache"
    raise FecamError(
        f"the weights or the layers of {recorded.name} have changed since this run was made",
        f"{remedy}, or start a new run",
    )
