"""What the kinds of backbone share: the loaded network, downloading, and filling its layers."""

import hashlib
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from fecam_cli.errors import FecamError, UsageError, first_line, some
from fecam_cli.records import Network, Preprocessing


class Backbone(NamedTuple):
    module: nn.Module  # from normalized images to pooled features
    network: Network

    @staticmethod
    def of(
        name: str, module: nn.Module, how: Preprocessing, file: Path | None = None
    ) -> "Backbone":
        weights, place = digest_weights(module), str(file) if file else None
        return Backbone(module, Network(name=name, file=place, weights=weights, preprocessing=how))


class DownloadError(FecamError):
    """Weights are neither cached nor within reach."""


@contextmanager
def downloading(name: str, file: Path | None = None) -> Iterator[None]:
    """Explain a failed download. A local `file` cannot take the place of these weights."""
    if file:
        raise UsageError("--checkpoint is for timm architectures: give hf:FOLDER for local weights")
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, FecamError):
            raise
        reason = textwrap.shorten(first_line(error), 160, placeholder=" …")
        raise DownloadError(
            f"cannot get the weights of {name} ({reason}). Check the name. "
            f"For a node with no network, run `fecam fetch --backbone {name}` on one that has a "
            "network and the same HF_HOME, or give local weights with --checkpoint"
        ) from error


def digest_weights(module: nn.Module) -> str:
    """A digest of the values alone, as a library may rename its layers between versions."""
    hashes = sorted(
        hashlib.sha256(tensor.detach().float().reshape(-1).numpy().data).digest()
        for tensor in module.parameters()
    )
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def load_state(module: nn.Module, state: Mapping[str, Tensor], origin: object, name: str) -> None:
    """Fill every layer. Keys beyond the layers, such as a head's, are ignored."""
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    unfit = [
        key
        for key, tensor in module.state_dict().items()
        if getattr(state.get(key), "shape", None) != tensor.shape and "num_batches" not in key
    ]
    if unfit:
        raise FecamError(
            f"{origin} does not hold weights for {name} ({some(unfit, 2)} missing or of another "
            "shape): name its architecture with --backbone"
        )
    module.load_state_dict(state, strict=False)
