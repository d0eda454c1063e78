"""Which backbone the settings mean, as far as that is known without loading torch."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from fecam_cli.errors import FecamError
from fecam_cli.features.local_files import digest_files, model_files, outside_data
from fecam_cli.records import HUGGING_FACE, ONNX, PAPER_VIT_ALIAS, TRAINED, Network
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader, is_checkpoint, read_checkpoint_header
from fecam_cli.store.files import locate

_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".onnx")


class WeightsMissingError(FecamError):
    """The local files of a recorded network are gone, or hold other weights."""


@dataclass(frozen=True)
class Choice:
    """A network to load: its name, and any local weights."""

    name: str | None  # none where only the file can tell
    file: Path | None = None
    recorded: Network | None = None  # the network that this must turn out to be
    earlier: Network | None = None  # the run's network so far, which this may or may not be

    def following(self, earlier: Network | None) -> Self:
        """Return a copy that takes the run's `earlier` weights from the hub, if it names them."""
        return replace(self, earlier=earlier)

    def revision_of(self, exact_name: str) -> str | None:
        """Return the hub's revision at which the run has used the network of that name."""
        known = self.recorded or self.earlier
        return known.revision if known and known.name == exact_name else None

    @property
    def in_use(self) -> Network | None:
        """The run's network, if it was made from these very local files.

        What the files leave open was settled then, and is not asked again.
        """
        earlier = self.earlier
        if self.recorded or earlier is None:
            return self.recorded
        is_same_folder = self.folder == model_folder(earlier.name)
        return earlier if is_same_folder and self.has_weights_of(earlier) else None

    @property
    def folder(self) -> Path | None:
        """The folder of `hf:FOLDER`."""
        return model_folder(self.name or "")

    @cached_property
    def checkpoint(self) -> CheckpointHeader | None:
        """The file's header, if `train-base` wrote it."""
        if self.name == TRAINED and self.file and self.file.is_file():
            return read_checkpoint_header(self.file)
        return None

    @property
    def weights(self) -> str | None:
        """What `Network.weights` will be, if a local file decides that."""
        if self.checkpoint:
            return self.checkpoint.weights
        if not (self.file and self.file.is_file()):
            return None
        endings = ("", ".data", "_data") if self.name == ONNX else ("",)
        return digest_files(Path(f"{self.file}{ending}") for ending in endings)

    @property
    def files(self) -> str | None:
        """The digest of all local files that the network loads from, if they are there."""
        if self.folder:
            return digest_files(model_files(self.folder)) if self.folder.is_dir() else None
        if self.name == ONNX and self.file and self.file.is_file():
            return digest_files([self.file, *outside_data(self.file)])
        return self.weights

    def has_other_weights(self, network: Network) -> bool:
        """Return whether this choice's local files exist, and are not those of `network`."""
        if self.weights not in (None, network.weights):
            return True
        return network.files is not None and self.files not in (None, network.files)

    def has_weights_of(self, network: Network) -> bool:
        """Return whether this choice's local files exist, and are those of `network`."""
        exists = self.folder.is_dir() if self.folder else self.weights is not None
        return exists and not self.has_other_weights(network)


def choose_backbone(settings: Settings, trained: Path) -> Choice:
    """Return the backbone that the settings name. `trained` is the file of `--backbone trained`."""
    name, file = settings.backbone, settings.checkpoint
    if name and (name.endswith(_WEIGHTS_SUFFIXES) or Path(name).is_file()):
        name, file = None, name
    if name == TRAINED:
        return Choice(TRAINED, trained)
    if not file:
        return Choice(name or PAPER_VIT_ALIAS)
    if file.lower().endswith(".onnx"):
        return Choice(ONNX, Path(file))
    is_trained = Path(file).is_file() and is_checkpoint(Path(file))
    return Choice(TRAINED if is_trained else name, Path(file))


def model_folder(name: str) -> Path | None:
    """Return the absolute folder of `hf:FOLDER`, and none for any other name, as on the hub."""
    text = name.removeprefix(HUGGING_FACE)
    if not (name.startswith(HUGGING_FACE) and text):
        return None
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own may raise)
    is_folder = path.is_absolute() or text.startswith(".") or path.is_dir()
    return path.resolve() if is_folder else None


def absolute_backbone(name: str, run_dir: Path | None = None) -> str:
    """Return `hf:FOLDER` with an absolute folder, and any other name as it is.

    With a `run_dir`, a folder that has moved along with that run is found where it is now.
    """
    folder = model_folder(name)
    if folder is None:
        return name
    return f"{HUGGING_FACE}{locate(run_dir, folder) if run_dir else folder}"


def choice_at(network: Network, place: Path) -> Choice:
    """Return the choice of a recorded network whose local file or folder lies at `place`."""
    if network.name.startswith(HUGGING_FACE):
        return Choice(f"{HUGGING_FACE}{place.resolve()}", recorded=network)
    return Choice(network.name, place, recorded=network)


def local_place(network: Network) -> Path | None:
    """Return the file or folder that a network was loaded from; none if it came from the hub."""
    if network.file:
        return Path(network.file)
    return None if network.revision else model_folder(network.name)


def find_base(base: Network, checkpoint: Path) -> Choice:
    """Find the network that a training started from. Its files may now lie by the checkpoint."""
    place = local_place(base)
    if place is None:
        return Choice(base.name, recorded=base)
    for candidate in (locate(checkpoint.parent, place), checkpoint.with_name(place.name)):
        choice = choice_at(base, candidate)
        if choice.has_weights_of(base):
            return choice
    raise WeightsMissingError(
        f"{checkpoint} needs the weights that were at {place}, which are gone or have changed",
        f"put that {'file' if base.file else 'folder'} back, or beside it",
    )
