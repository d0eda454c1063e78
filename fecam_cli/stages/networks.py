"""Which backbone the settings mean, and loading it. Only the loading needs torch."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.records import PAPER_VIT_ALIAS, TRAINED, Network
from fecam_cli.settings import Settings
from fecam_cli.stages.request import Request
from fecam_cli.store.checkpoint import (
    CheckpointHeader,
    is_checkpoint,
    read_checkpoint,
    read_checkpoint_header,
)
from fecam_cli.store.run import Run

if TYPE_CHECKING:
    from fecam_cli.backbones.inference import Extractor
    from fecam_cli.backbones.pretrained import Backbone

log = logging.getLogger(__name__)

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


@dataclass(frozen=True)
class Choice:
    name: str | None  # none where only the file can tell
    file: Path | None = None

    @cached_property
    def checkpoint(self) -> CheckpointHeader | None:
        ours = self.name == TRAINED and self.file and self.file.exists()
        return read_checkpoint_header(self.file) if ours and self.file else None

    @cached_property
    def weights(self) -> str | None:
        """The digest of local weights, known without loading them."""
        if self.checkpoint:
            return self.checkpoint.weights
        if not (self.file and self.file.is_file()):
            return None
        with self.file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def preferring_trained(request: Request) -> Request:
    """Read `--backbone resnet18` as the run's own ResNet-18, where it has or plans one."""
    run, settings = request.run, request.settings
    planned = bool(settings.epochs) and not (request.flags.backbone or request.flags.checkpoint)
    if settings.backbone and not planned and not settings.checkpoint and run.backbone.exists():
        own = read_checkpoint_header(run.backbone).settings["backbone"]
        planned = settings.backbone == own and ("." not in own or bool(settings.epochs))
    return request.with_flags(backbone=TRAINED) if planned else request


def choose(run: Run, settings: Settings) -> Choice:
    name, file = settings.backbone, settings.checkpoint
    if name and (name.endswith(_WEIGHTS_SUFFIXES) or Path(name).is_file()):
        name, file = None, name
    if file and name != TRAINED:
        ours = Path(file).is_file() and is_checkpoint(Path(file))
        return Choice(TRAINED if ours else name, Path(file))
    if name == TRAINED or (name is None and (run.backbone.exists() or run.training.exists())):
        return Choice(TRAINED, run.backbone)
    return Choice(name or PAPER_VIT_ALIAS)


def check_present(choice: Choice, run: Run) -> None:
    if choice.file is None or choice.file.is_file():
        return
    if choice.file != run.backbone:
        raise UsageError(f"there is no weights file {choice.file}: check the path")
    if run.training.exists():
        raise FecamError("the backbone's training is unfinished: resume it with `fecam train-base`")
    raise FecamError(f"{run.backbone} is missing: make it with `fecam train-base`")


def _load_trained(file: Path, settings: Settings) -> "Backbone":
    import torch

    from fecam_cli.backbones import architectures, pretrained

    header, tensors = read_checkpoint(file)
    name = header.settings["backbone"]
    module = architectures.build(name, header.preprocessing.size, header.settings["stem"])
    state = {key.removeprefix("backbone."): torch.tensor(value) for key, value in tensors.items()}
    pretrained.load_state(module, state, file, name)
    network = Network(
        name=TRAINED,
        file=str(file.resolve()),
        weights=header.weights,
        preprocessing=architectures.adjusted(header.preprocessing, settings),
        trained_on=header.trained_on,
        training=header.settings | {"epochs": header.epochs},
    )
    return pretrained.Backbone(module, network)


def load(choice: Choice, settings: Settings) -> "Backbone":
    from fecam_cli.backbones.pretrained import load_pretrained

    if choice.name == TRAINED and choice.file:
        return _load_trained(choice.file, settings)
    backbone = load_pretrained(choice.name, choice.file, settings)
    network = replace(backbone.network, weights=choice.weights or backbone.network.weights)
    return replace(backbone, network=network)


def reload(network: Network, request: Request) -> "Backbone":
    """The very network that a file was made with. Local weights may have moved since."""
    choice = Choice(network.name)
    if network.file:
        places = [request.settings.checkpoint, network.file]
        own = [request.run.backbone] if network.name == TRAINED else []
        choices = (Choice(network.name, Path(place)) for place in [*own, *places] if place)
        choice = next((each for each in choices if each.weights == network.weights), Choice(None))
        if not choice.file:
            raise FecamError(
                f"the weights that this run was made with are no longer at {network.file}: "
                "name that file with --checkpoint, or bring the run up to date with `fecam run`"
            )
    backbone = load(choice, Settings(img_size=network.preprocessing.size))
    if backbone.network.weights != network.weights:
        raise FecamError(
            f"the weights of {network.name} have changed since this run was made: restore the "
            "old ones to the Hugging Face cache, or start a new run"
        )
    if network.stands_in_for:
        log.info("Backbone: %s", network.describe())
    return replace(backbone, network=network)


def start(backbone: "Backbone", settings: Settings) -> tuple["Extractor", Network]:
    """An extractor on the best device, and the network with the precision that it runs in."""
    from fecam_cli.backbones.hardware import choose_hardware
    from fecam_cli.backbones.inference import Extractor

    hardware = choose_hardware(settings)
    network = replace(backbone.network, precision=hardware.precision)
    return Extractor(backbone, hardware, settings.batch_size), network


def restart(network: Network | None, request: Request) -> "Extractor":
    """An extractor for new images that matches the features of a classifier."""
    network = require(network)
    # Float32 stays float32; 16 bits stay 16 bits on hardware that has them.
    precision = Settings(amp=False if network.precision == "float32" else None)
    return start(reload(network, request), request.settings.over(precision))[0]


def require(network: Network | None) -> Network:
    if network is None:
        raise FecamError(
            "this classifier was fitted on imported features, so it has no backbone to read "
            "images with: use it on features through `fecam_cli.FeCAM.load`, or start from "
            "`fecam extract` or `fecam add` in another --run-dir"
        )
    return network
