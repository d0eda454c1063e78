"""Backbones made by `train-base`: whole networks, or adapters for a pretrained one."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fecam_cli.errors import FecamError
from fecam_cli.features import adapters, architectures, backbones
from fecam_cli.features.backbones.base import Backbone
from fecam_cli.features.checkpoints import load_state
from fecam_cli.features.choice import Choice
from fecam_cli.records import TRAINED, Network
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import Tensors, read_checkpoint


def matches(name: str) -> bool:
    return name == TRAINED


def _below(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    named = (
        (key.removeprefix(prefix), value)
        for key, value in tensors.items()
        if key.startswith(prefix)
    )
    return {key: torch.tensor(value) for key, value in named}


def updates_in(tensors: Tensors) -> dict[str, Tensor]:
    """A checkpoint's adapters, as `adapters.merge` takes them."""
    return _below("backbone.adapters.", tensors)


def load_pretrained(base: Network, checkpoint: Path, size: int | None = None) -> Backbone:
    """The network that a training started from. Local weights may have moved to the checkpoint."""
    choice = Choice(base.name, recorded=base)
    if base.file:
        places = (Path(base.file), checkpoint.with_name(Path(base.file).name))
        choices = (replace(choice, file=place) for place in places)
        if not (found := next((c for c in choices if c.weights == base.weights), None)):
            raise FecamError(
                f"{checkpoint} needs the weights that were at {base.file}: "
                "put that file back, or beside it"
            )
        choice = found
    settings = Settings(img_size=size).over(Settings(**base.settings))
    backbone = backbones.load_backbone(choice, settings)
    # A table of positions is resized for the images, which changes the digest.
    if settings.img_size == base.preprocessing.size and backbone.network.weights != base.weights:
        raise _other_weights(base, checkpoint)
    return backbone


def _other_weights(base: Network, checkpoint: Path) -> FecamError:
    return FecamError(
        f"the weights of {base.name} have changed since {checkpoint} was made from them: "
        "restore the old ones, or start a new run"
    )


def load(choice: Choice, settings: Settings) -> Backbone:
    header, tensors = read_checkpoint(file := Path(str(choice.file)))
    settings = settings.over(Settings(draft=bool(header.preprocessing.draft)))
    network = Network(
        name=TRAINED,
        file=str(file.resolve()),
        weights=header.weights,
        preprocessing=architectures.adjusted(header.preprocessing, settings),
        trained_on=header.trained_on,
        training=header.settings,
    )
    if base := header.adapts:
        module = load_pretrained(base, file, network.preprocessing.size).module
        if not adapters.merge(module, updates_in(tensors)):
            raise _other_weights(base, file)
        network = replace(network, adapted=not header.left_frozen)
    else:
        name, stem = header.architecture or header.settings["backbone"], header.settings["stem"]
        module = architectures.build(name, header.preprocessing.size, stem)
        load_state(module, _below("backbone.", tensors), file, name)
    if base := header.base:
        network = replace(network, key=base.key, stem=base.stem, stands_in_for=base.stands_in_for)
    return Backbone(module, network)
