"""A loaded network, whatever its kind, and the digests of its tensors."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fecam_cli.errors import UsageError
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings

# These tables may be resized as they load, which each CPU rounds in its own way. So they are left
# out of `Network.tensors`, and the probe covers them.
_POSITION_TABLE = re.compile(r"pos_emb|position|rel_pos|attention_biases")


class Backbone(NamedTuple):
    """A loaded network, in float32 on the CPU, and its record."""

    module: nn.Module  # from normalized images to pooled features
    network: Network
    needs: Settings = Settings()  # how it must be run, if it leaves no choice
    feature_dim: int | None = None  # if a forward pass has shown it

    @staticmethod
    def of(name: str, module: nn.Module, preprocessing: Preprocessing, **more: Any) -> "Backbone":
        """Return a module with a record of its digests. `more` has other fields of `Network`."""
        weights, tensors = digest_module(module)
        network = Network(
            name=name, weights=weights, tensors=tensors, preprocessing=preprocessing, **more
        )
        return Backbone(module, network)


def refuse_local_weights(file: object) -> None:
    """Raise if `--checkpoint` is given for a kind of backbone that takes none."""
    if file:
        raise UsageError(
            "--checkpoint is for timm architectures", "give hf:FOLDER for local weights"
        )


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def hash_tensor(tensor: Tensor) -> bytes:
    """Return the SHA-256 of a tensor's values in float32."""
    return hashlib.sha256(tensor.detach().cpu().float().reshape(-1).numpy().data).digest()


def digest_module(module: nn.Module) -> tuple[str, str]:
    """Return `Network.weights` and `Network.tensors` for a module.

    Both are digests of values alone, as a library may rename its layers between versions.
    """
    parameters = {name: hash_tensor(tensor) for name, tensor in module.named_parameters()}
    portable = [each for name, each in parameters.items() if not _POSITION_TABLE.search(name)]
    statistics = [
        hash_tensor(buffer)
        for layer in module.modules()
        if hasattr(layer, "running_var")
        for buffer in layer.buffers(recurse=False)
        if buffer.is_floating_point()
    ]
    return _digest_in_any_order(parameters.values()), _digest_in_any_order(portable + statistics)


def _digest_in_any_order(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()[:16]
