"""The local files that a network loads from, and their digests. Nothing here needs torch."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fecam_cli.errors import FecamError, MissingExtraError

# What transformers reads from a model's folder. A README or a trainer's state decides no feature.
_MODEL_FILES = (
    "config.json",
    "*processor_config.json",
    "adapter_config.json",
    "adapter_model.bin",
    "*.index.json",
    "*.safetensors",
    "pytorch_model*.bin",
)


class _FileState(NamedTuple):
    """A file, with what changes whenever it is written or replaced."""

    path: Path
    signature: tuple[int, ...]


def _state_of(path: Path) -> _FileState:
    found = path.stat()
    return _FileState(path, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


def digest_files(paths: Iterable[Path]) -> str:
    """Return a digest of the bytes of those files that exist. Unchanged files are read once."""
    return _digest_states(tuple(_state_of(path) for path in paths if path.is_file()))


@lru_cache(maxsize=64)
def _digest_states(states: tuple[_FileState, ...]) -> str:
    total = hashlib.sha256()
    for state in states:
        with state.path.open("rb") as stream:
            hashlib.file_digest(stream, lambda: total)
    return total.hexdigest()[:16]


def model_files(folder: Path) -> list[Path]:
    """Return the files of a Hugging Face model's folder that decide its features."""
    found = {path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    return sorted((path for path in found if not path.name.startswith(".")), key=lambda p: p.name)


def config_beside(weights: Path) -> dict[str, Any]:
    """Return the config.json beside a file of weights. It is empty if there is none to read."""
    try:
        return dict(json.loads(weights.with_name("config.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


class AdapterError(FecamError):
    """What was named as a network is only an adapter for one."""

    def __init__(self, name: object) -> None:
        super().__init__(
            f"{name} holds a PEFT adapter, and not a whole network",
            "merge the adapter into its base model with merge_and_unload(), save that and its "
            "image processor in a new folder, and give --backbone hf:FOLDER",
        )


def check_is_no_adapter(place: Path) -> None:
    """Raise if a folder, or a file of weights, is an adapter as the library PEFT saves it."""
    folder = place.parent if place.stem == "adapter_model" else place
    if (folder / "adapter_config.json").is_file():
        raise AdapterError(place)


def outside_data(onnx_file: Path) -> list[Path]:
    """Return the files in which an ONNX file says that its tensors lie."""
    return [onnx_file.parent / name for name in _outside_names(_state_of(onnx_file))]


@lru_cache(maxsize=16)
def _outside_names(state: _FileState) -> list[str]:
    try:
        import onnx
    except ImportError:
        raise MissingExtraError("An ONNX backbone", "onnx") from None
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(state.path.read_bytes())
    except DecodeError:  # ONNX Runtime says what is wrong when it loads the file
        return []
    return sorted(set(_locations_in(model)))


def _locations_in(message: Any) -> Iterator[str]:
    """Yield the location of each outside tensor in an ONNX message, subgraphs included."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            is_single = hasattr(value, "ListFields")
            for inner in [value] if is_single else value:
                yield from _locations_in(inner)
