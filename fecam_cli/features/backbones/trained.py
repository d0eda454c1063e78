"""Backbones made by `train-base`: whole networks, or adapters for a pretrained one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fecam_cli.errors import FecamError
from fecam_cli.features import adapters, architectures, pooling
from fecam_cli.features.backbone import Backbone, digest_module
from fecam_cli.features.checkpoints import load_state
from fecam_cli.features.choice import Choice
from fecam_cli.records import TRAINED, Network, digest
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import Tensors, read_checkpoint


def tensors_under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): torch.tensor(value)
        for name, value in tensors.items()
        if name.startswith(prefix)
    }


def updates_in(tensors: Tensors) -> dict[str, Tensor]:
    """Return a checkpoint's adapters, as `adapters.merge` takes them."""
    return tensors_under("backbone.adapters.", tensors)


def load(
    choice: Choice, settings: Settings, load_pretrained: Callable[[Network, Path, int], Backbone]
) -> Backbone:
    """Load a checkpoint of `train-base`. Adapters merge into what `load_pretrained` gives."""
    file = Path(str(choice.file))
    header, tensors = read_checkpoint(file)
    settings = settings.over(Settings(draft=bool(header.preprocessing.draft)))
    network = Network(
        name=TRAINED,
        file=str(file.resolve()),
        weights=header.weights,
        preprocessing=architectures.adjusted(header.preprocessing, settings),
        trained_on=header.trained_on,
        training=header.settings,
    )
    base = header.base
    if header.adapts:
        frozen = load_pretrained(header.adapts, file, network.preprocessing.size)
        module, updates = frozen.module, updates_in(tensors)
        if not adapters.merge(module, updates):
            raise FecamError(
                f"the weights of {header.adapts.name} have changed since {file} was made from them",
                "restore the old ones, or start a new run",
            )
        # The merged weights are not hashed, as each CPU rounds their products in its own way.
        before = frozen.network.tensors
        network = replace(
            network,
            architecture=frozen.network.architecture,
            tensors=digest(before, header.weights) if updates else before,
            adapted=not header.left_frozen,
        )
    else:
        name = header.architecture or header.settings["backbone"]
        size, state = header.preprocessing.size, tensors_under("backbone.", tensors)
        module = architectures.build(name, size, header.settings["stem"])
        if base and pooling.has_a_choice(module):
            module = architectures.build(name, size, **pooling.timm_options(base.pooling, state))
        load_state(module, state, file, name)
        _, loaded_tensors = digest_module(module)
        network = replace(network, architecture=name, tensors=loaded_tensors)
    if base:
        network = replace(network, key=base.key, stem=base.stem, stands_in_for=base.stands_in_for)
    if base and base.file:  # the pooling of any other network is a part of its architecture
        network = replace(network, pooling=base.pooling)
    return Backbone(module, network)
