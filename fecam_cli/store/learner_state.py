"""The saved state of a learner that has tasks left: a safetensors file with a checksum."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors.numpy import save

from fecam_cli.store.checkpoint import Tensors, digest_tensors, opened
from fecam_cli.store.files import DamagedFileError

log = logging.getLogger(__name__)

FORMAT = "fecam-learner"
VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far a learner has come."""

    task: int
    phase: int = 0
    steps: int = 0  # that were taken in that phase
    seconds: float = 0.0


def encode_state(stamp: str, position: Position, tensors: Tensors) -> bytes:
    """Return the content of the file. `stamp` is a digest of all that decides the result."""
    tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    text = msgspec.json.encode(position).decode()
    metadata = {"format": FORMAT, "version": str(VERSION), "stamp": stamp, "position": text}
    return save(tensors, metadata | {"sum": digest_tensors(tensors, text.encode())})


def read_state(path: Path, stamp: str) -> tuple[Position, Tensors] | None:
    """Return the saved state, if there is a sound one of the training with this stamp."""
    try:
        with opened(path) as file:
            metadata = file.metadata() or {}
            if metadata["stamp"] != stamp:
                log.info("Starting again, as the images or the code have changed since the stop")
                return None
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["sum"] != digest_tensors(tensors, metadata["position"].encode()):
                raise DamagedFileError(path, "it fails its checksum")
            return msgspec.json.decode(metadata["position"], type=Position), tensors
    except FileNotFoundError:
        return None
    except DamagedFileError as error:
        log.warning("starting again, as %s", error)
        return None
