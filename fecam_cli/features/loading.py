"""Finding and loading the very network that a file records."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features import graphs
from fecam_cli.features.choice import (
    Choice,
    WeightsMissingError,
    absolute_backbone,
    choice_at,
    find_base,
    local_place,
)
from fecam_cli.records import HUGGING_FACE, STEM_POOLS, TOKEN, TRAINED, Network
from fecam_cli.settings import WHOLE_RANGE, Settings, differences
from fecam_cli.store.checkpoint import is_checkpoint, read_checkpoint
from fecam_cli.store.files import DamagedFileError, locate

if TYPE_CHECKING:
    from fecam_cli.features.backbone import Backbone

log = logging.getLogger(__name__)

OWN_BACKBONE = "backbone.safetensors"  # in a run directory


@dataclass(frozen=True)
class Places:
    """Where the local files of a recorded network may lie now."""

    run_dir: Path
    checkpoint: Path | None = None  # the user's --checkpoint, absolute
    insist: bool = False  # it was typed on this command, so no other file will do


def require_network(network: Network | None) -> Network:
    """Return a classifier's network, or raise the error for one that has none."""
    if network is None:
        raise FecamError(
            "this classifier was fitted on imported features, so it has no backbone to read "
            "images with",
            "use it on features through `fecam_cli.FeCAM.load`, or start from images in another "
            "--run-dir",
        )
    return network


def stem_setting(network: Network) -> Settings:
    """Return the `--stem-pool` that a network was given, by a flag or by default."""
    return Settings(stem_pool=STEM_POOLS.get(network.stem or ""))


def network_differences(
    recorded: Mapping[str, Any], network: Network, asked: Settings, backbone: str | None
) -> list[str]:
    """Describe each asked setting that differs from those `recorded` with a network.

    `backbone` is the name of the asked backbone, if that seems to be another one.
    """
    if backbone == absolute_backbone(network.name):
        backbone = None
    wanted = replace(asked.only("network", "int8"), backbone=backbone, checkpoint=None)
    if asked.layers == Settings(**network.settings).layers:  # the record may say "auto"
        wanted = wanted.without("layers")
    if asked.levels == WHOLE_RANGE and network.preprocessing.levels is None:
        wanted = wanted.without("levels")
    recorded = {**recorded, "draft": bool(network.preprocessing.draft), "int8": network.is_int8}
    recorded["pooling"] = network.pooling or TOKEN
    if backbone and network.trained_on:  # the record says only "trained", which nobody typed
        recorded["backbone"] = network.describe()
    return differences(recorded, wanted.given())


def find_weights(network: Network, places: Places) -> Choice:
    """Find a network's local files, which may have moved, and check them and an adapter's base."""
    named = places.checkpoint
    start = network.training.get("checkpoint")
    if start and named in (Path(start), locate(places.run_dir, Path(start))):
        named = None  # the file that training started from stands for the trained backbone
    if named and places.insist:
        choice = _at_named_place(network, named)
    else:
        choice = _at_any_place(network, places.run_dir, named)
    _with_bases(choice)
    return choice


def _at_named_place(network: Network, named: Path) -> Choice:
    if network.revision or not (network.file or network.name.startswith(HUGGING_FACE)):
        raise UsageError(
            f"--checkpoint is for local weights, and this run is on {network.name}", "leave it out"
        )
    choice = choice_at(network, named)
    if _holds(choice, network) or _is_saved_anew(choice, network):
        return choice
    raise FecamError(
        f"{named} is missing or holds another network's weights",
        f"name those that were at {local_place(network) or network.name}, "
        "or leave out --checkpoint",
    )


def _at_any_place(network: Network, run_dir: Path, named: Path | None) -> Choice:
    place = local_place(network)
    if place is None:
        return Choice(network.name, recorded=network)
    candidates = [locate(run_dir, place)]
    if network.name == TRAINED:
        candidates.insert(0, run_dir / OWN_BACKBONE)
    for candidate in candidates:
        choice = choice_at(network, candidate)
        if choice.has_weights_of(network):
            return choice
    if named and _holds(choice_at(network, named), network):
        return choice_at(network, named)
    what_happened = "have changed, and are" if candidates[-1].exists() else "are"
    raise WeightsMissingError(
        f"the weights that this classifier was made with {what_happened} no longer at {place}",
        "put them back, or name a copy of them with --checkpoint",
    )


def _holds(choice: Choice, network: Network) -> bool:
    """Return whether a user's file, which may be of any kind, is the one that `network` records."""
    file = choice.file
    if network.name == TRAINED and not (file and file.is_file() and is_checkpoint(file)):
        return False
    return choice.has_weights_of(network)


def _is_saved_anew(choice: Choice, network: Network) -> bool:
    """Return whether other bytes load as the same network, as after a change of file format."""
    if not (network.tensors and graphs.is_installed("torch")):
        return False
    with suppress(FecamError, OSError):
        _load(choice, network)
        return True
    return False


def _with_bases(choice: Choice) -> list[Choice]:
    """Return a choice, and the networks that it holds adapters for. Raise if one is missing."""
    if choice.file and choice.checkpoint and choice.checkpoint.adapts:
        return [choice, *_with_bases(find_base(choice.checkpoint.adapts, choice.file))]
    return [choice]


def reload_backbone(network: Network, places: Places) -> "Backbone":
    """Load a recorded network, which must prove on the probe image that it is the same one."""
    backbone = _load(find_weights(network, places), network)
    if network.stands_in_for:
        log.info("Network: %s", network.describe())
    return backbone


def _load(choice: Choice, network: Network) -> "Backbone":
    from fecam_cli.features.backbones import load_backbone

    backbone = load_backbone(choice, Settings(**network.settings))
    return backbone._replace(network=network.completed_by(backbone.network))


def graph_cache_file(network: Network, places: Places) -> Path | None:
    """Return where a run's graph is cached, after checking that its weights are still there."""
    if not graphs.is_installed("torch"):
        return graphs.cache_file(network)
    choices = _with_bases(find_weights(network, places))  # no run may come to depend on a cache
    if network.tensors:
        return graphs.cache_file(network)
    # Such a record may fit other networks too, so its graph is shared with no other run.
    return graphs.cache_file(network, [str(places.run_dir.resolve()), *(c.files for c in choices)])


def check_network_files(network: Network, places: Places) -> None:
    """Raise if a local file that the network needs is missing or has changed.

    This imports no torch and downloads nothing. A bundle needs its graphs, and no weights.
    """
    other_precision = network.in_precision(int8=not network.is_int8)
    for each in (network, other_precision):
        if graphs.is_bundled(each, places.run_dir):
            graphs.check_bundled(each, places.run_dir)
    if graphs.is_bundled(network, places.run_dir):
        return
    places = replace(places, insist=False)
    for choice in _with_bases(find_weights(network, places)):
        if choice.file and choice.checkpoint:
            try:
                read_checkpoint(choice.file)
            except DamagedFileError as error:
                raise FecamError(str(error), "restore it from a copy") from error
    graphs.warn_if_damaged(graph_cache_file(network, places), network)
