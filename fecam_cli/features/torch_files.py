"""The contents of a file from `torch.save` or safetensors, read without running code from it."""

import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

from fecam_cli.data.pickles import Inert, InertUnpickler
from fecam_cli.errors import FecamError, first_line

# What wrappers and pickled modules put between the names of the layers.
WRAPPERS = {
    *("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
    *("_forward_module", "_modules", "_parameters", "_buffers"),
}
_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
MAX_DEPTH = 40


class _TensorUnpickler(InertUnpickler):
    """Also builds tensors. `weights_only` refuses a file for the settings saved beside them."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in _BUILDERS:
            # Wrapped, since a pickle can set attributes on whatever it is given.
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return super().find_class(module, name)


_PICKLE = SimpleNamespace(
    __name__="pickle",
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def _load(path: Path) -> Any:
    """Load a safetensors or `torch.save` file, with inert records in place of its objects."""
    if path.suffix == ".safetensors":
        return load_file(path)
    with path.open("rb") as file:
        names = zipfile.ZipFile(file).namelist() if file.read(2) == b"PK" else []
    if any(name.lower().endswith("constants.pkl") for name in names):
        raise ValueError("it is a TorchScript program")  # which `torch.load` would run
    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, "cpu", pickle_module=_PICKLE, weights_only=False)


def _leaves(value: Any, keys: tuple[str, ...], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield each nested value with its dotted path. `above` has the ids of its containers."""
    if id(value) in above or len(above) > MAX_DEPTH:
        return
    if isinstance(value, Inert) and isinstance(value.state, dict):  # an object, by its attributes
        items: Any = [*value.items(), *value.state.items()]
    elif isinstance(value, dict) and value:
        items = value.items()
    elif isinstance(value, list | tuple) and value and isinstance(value[0], dict | torch.Tensor):
        items = enumerate(value)
    else:
        yield ".".join(key for key in keys if key not in WRAPPERS), value
        return
    for key, inner in items:
        yield from _leaves(inner, (*keys, *str(key).split(".")), (*above, id(value)))


def read_values(path: Path) -> dict[str, Any]:
    """Read each value in the file's dicts and lists, by a dotted path such as `model.fc.weight`."""
    try:
        return dict(_leaves(_load(path), (), ()))
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise FecamError(
            f"{path} is damaged, or is not a file of tensors ({first_line(error)})",
            "save them with torch.save or as .safetensors. A whole network can be an ONNX file",
        ) from error
