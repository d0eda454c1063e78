"""What the kinds of backbone share: the loaded network, and the digest of its weights."""

import hashlib
from typing import Any, NamedTuple

from torch import nn

from fecam_cli.errors import UsageError
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings


class Backbone(NamedTuple):
    module: nn.Module  # from normalized images to pooled features
    network: Network
    needs: Settings = Settings()  # how it must be run, if it leaves no choice

    @staticmethod
    def of(name: str, module: nn.Module, how: Preprocessing, **more: Any) -> "Backbone":
        weights = digest_weights(module)
        return Backbone(module, Network(name=name, weights=weights, preprocessing=how, **more))


def refuse_local_weights(file: object) -> None:
    if file:
        raise UsageError("--checkpoint is for timm architectures: give hf:FOLDER for local weights")


def digest_weights(module: nn.Module) -> str:
    """A digest of the values alone, as a library may rename its layers between versions."""
    hashes = sorted(
        hashlib.sha256(tensor.detach().float().reshape(-1).numpy().data).digest()
        for tensor in module.parameters()
    )
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
