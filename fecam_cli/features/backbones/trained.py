"""Backbones made by `train-base`."""

from pathlib import Path

import torch

from fecam_cli.features import architectures
from fecam_cli.features.backbones.base import Backbone
from fecam_cli.features.checkpoints import load_state
from fecam_cli.features.choice import Choice
from fecam_cli.records import TRAINED, Network
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import read_checkpoint


def matches(name: str) -> bool:
    return name == TRAINED


def load(choice: Choice, settings: Settings) -> Backbone:
    header, tensors = read_checkpoint(file := Path(str(choice.file)))
    architecture = header.architecture or header.settings["backbone"]
    module = architectures.build(architecture, header.preprocessing.size, header.settings["stem"])
    state = {key.removeprefix("backbone."): torch.tensor(value) for key, value in tensors.items()}
    load_state(module, state, file, architecture)
    network = Network(
        name=TRAINED,
        file=str(file.resolve()),
        weights=header.weights,
        preprocessing=architectures.adjusted(header.preprocessing, settings),
        trained_on=header.trained_on,
        training=header.settings | {"epochs": header.epochs},
    )
    return Backbone(module, network)
