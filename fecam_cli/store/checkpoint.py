"""Checkpoints of `train-base`: safetensors files with a header and a checksum."""

import hashlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fecam_cli.errors import counted
from fecam_cli.records import Network, Preprocessing, Task, digest
from fecam_cli.store.files import DamagedFileError, check_version
from fecam_cli.store.migrate import header_sum, upgrade_header

FORMAT = "fecam-checkpoint"
VERSION = 3

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class AdapterScores:
    """The accuracy of `fecam-pooled` on images of the base task that adapters do not train on."""

    images: int
    frozen: float
    adapted: float
    samples: list[str] = field(default_factory=list)  # a digest of each one's id, for photos


@dataclass(frozen=True, kw_only=True)
class CheckpointHeader:
    """How a backbone or its adapters were trained, and how far that has come."""

    given: dict[str, Any]  # the settings that the user chose
    settings: dict[str, Any]  # all of them, resolved
    dataset: str
    samples: str  # digest of the list of training samples
    trained_on: Task
    # For each of those classes, the digests of its files, in 8 bytes each. Older files lack them.
    images: dict[str, bytes] = field(default_factory=dict, repr=False)
    preprocessing: Preprocessing
    architecture: str | None = None  # if another stood in for the one that `backbone` names
    base: Network | None = None  # the pretrained network that the training started from
    validation: AdapterScores | None = None
    left_frozen: str | None = None  # why there are no adapters, though they were asked for
    steps: int = 0  # optimizer steps taken
    epochs: int = 0  # whole epochs among them
    head_accuracy: float | None = None
    weights: str = ""  # the network's identity: the checksum that the file was first written with
    checksum: str = ""  # digest of the tensors, and of the weights that they adapt

    @property
    def adapts(self) -> Network | None:
        """The network that the tensors belong to, if they are only adapters."""
        return self.base if self.settings.get("adapt") else None

    @property
    def is_of_photos(self) -> bool:
        """Whether `add` made it, from photos that belong to no data set."""
        return self.adapts is not None and "dataset" not in self.settings

    def hiding(self, gone: Container[str]) -> Self:
        """Return a copy that no longer names these classes among those that it was trained on."""
        base = self.base
        if base and base.trained_on:
            base = replace(base, trained_on=base.trained_on.hiding(gone))
        images = {name: own for name, own in self.images.items() if name not in gone}
        return replace(self, base=base, trained_on=self.trained_on.hiding(gone), images=images)

    def describe(self) -> str:
        name, classes = self.settings["backbone"], counted(len(self.trained_on.classes), "class")
        if self.left_frozen:
            return f"{name}, left frozen, as {self.left_frozen}"
        adapted = " adapted for" if self.adapts else ""
        return f"{name},{adapted} {counted(self.epochs, 'epoch')} on {classes} of {self.dataset}"


def _digest_weights(header: CheckpointHeader, tensors: Tensors) -> str:
    start = digest(header.adapts.definition).encode() if header.adapts else b""
    return digest_tensors(tensors, start)


def digest_tensors(tensors: Tensors, start: bytes) -> str:
    """Return a digest of some bytes, and of the names, types, shapes and values of tensors."""
    total = hashlib.sha256(start)
    for name in sorted(tensors):
        total.update(f"{name} {tensors[name].dtype} {tensors[name].shape}".encode())
        total.update(tensors[name].reshape(-1).data)
    return total.hexdigest()[:16]


def encode_checkpoint(header: CheckpointHeader, tensors: Tensors) -> bytes:
    """Return the content of a checkpoint's file."""
    # safetensors silently scrambles arrays that are not in C order.
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    checksum = _digest_weights(header, tensors)
    header = replace(header, weights=header.weights or checksum, checksum=checksum)
    text = msgspec.json.encode(header).decode()
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "header": text,
        "sum": header_sum(VERSION, text),
    }
    return save(tensors, metadata)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. What goes wrong in reading it counts as damage."""
    try:
        path.open("rb").close()  # safetensors calls every unreadable file missing
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise DamagedFileError(path, error) from error


def is_checkpoint(path: Path) -> bool:
    """Return whether these weights were written by `train-base`."""
    if path.suffix != ".safetensors":
        return False
    with opened(path) as file:
        return (file.metadata() or {}).get("format") == FORMAT


def _header(path: Path, metadata: dict[str, str]) -> CheckpointHeader:
    if metadata.get("format") != FORMAT or not metadata["version"].isdecimal():
        raise DamagedFileError(path, "it has no fecam header")
    version = int(metadata["version"])
    check_version(path, version, VERSION)
    if metadata["sum"] != header_sum(version, metadata["header"]) or version == 0:
        raise DamagedFileError(path, "its header fails its checksum")
    fields = msgspec.json.decode(metadata["header"])
    fields = upgrade_header(FORMAT, version, fields)
    return msgspec.convert(fields, CheckpointHeader)


def read_checkpoint_header(path: Path) -> CheckpointHeader:
    with opened(path) as file:
        return _header(path, file.metadata() or {})


def read_checkpoint(path: Path) -> tuple[CheckpointHeader, Tensors]:
    with opened(path) as file:
        header = _header(path, file.metadata() or {})
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _digest_weights(header, tensors) != header.checksum:
        raise DamagedFileError(path, "its weights fail their checksum")
    return header, tensors
