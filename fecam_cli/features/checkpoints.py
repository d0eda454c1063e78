"""Finding one network's weights in a checkpoint, however a training tool has wrapped them."""

import re
import sys
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.features.torch_files import WRAPPERS

State = Mapping[str, Tensor]

# Other names for a ResNet's layers: PyCIL's, those of CIFAR scripts, and those of nn.Sequential.
SPELLINGS = [
    (re.compile(theirs), ours)
    for theirs, ours in {
        r"^(conv1\.)?0\.": "conv1.",
        r"^(conv1\.)?1\.": "bn1.",
        r"\.shortcut\.": ".downsample.",
        **{rf"^{stage + 3}\.": f"layer{stage}." for stage in range(1, 5)},
    }.items()
]
HEAD = re.compile(
    r"(\w*_)?(fc|heads?|classifier|classif|linear|logits|proj|projector|projection|predictor"
    r"|prototypes|decoder|mask_token|criterion|loss)\d*(_\w*)?(\.|$)"
    r"|9\.\w+$"  # a ResNet's `fc`, as the tenth layer of an nn.Sequential
)
ADAPTER = re.compile(r"adapt(?!ive)|(?<![a-z])lora|prompt|ssf_", re.IGNORECASE)
# Counters, and attention's indices and masks, which follow from the architecture.
NO_WEIGHTS = re.compile(r"num_batches|n_averaged|relative_(position_index|coords_table)|attn_mask")
USUAL_KEYS = ("state_dict.", "model.")  # of the network itself, beside copies such as its average


def tensors_among(values: Mapping[str, object]) -> State:
    """Return the tensors among all the values of a checkpoint."""
    return {key: value for key, value in values.items() if isinstance(value, Tensor)}


def _respelled(key: str, layers: Container[str]) -> str:
    """Return the spelling of a tensor's name that is among `layers`, or else the name as it is."""
    if key in layers:
        return key
    spellings = (pattern.sub(ours, key) for pattern, ours in SPELLINGS)
    return next((each for each in spellings if each in layers), key)


def _needed(module: nn.Module) -> State:
    """Return the module's tensors that a checkpoint must supply."""
    return {key: t for key, t in module.state_dict().items() if "num_batches" not in key}


def _tensors_under(state: State, prefix: str, module: nn.Module) -> State:
    """Return the tensors under a prefix, by the module's names for them."""
    layers = module.state_dict()
    inner = ((key.removeprefix(prefix), t) for key, t in state.items() if key.startswith(prefix))
    return {_respelled(key, layers): tensor for key, tensor in inner}


def _prefixes(state: State, module: nn.Module) -> list[str]:
    """Return the prefixes under which a checkpoint names the most of the module's layers."""
    needed, counts = _needed(module), Counter[str]()
    for key in state:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        counts.update(key[:at] for at in starts if _respelled(key[at:], needed) in needed)
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most] or [""]
    return best if 2 * most > len(needed) else best[:1]  # stray matches are no rival networks


def find_network(
    state: State, module: nn.Module, key: str | None, file: Path, is_in_use: bool
) -> State:
    """Return the tensors of the one network in a checkpoint that fits, or of that under `key`.

    Where a run has the file `is_in_use` with no key, that means the network with the usual key.
    """
    prefixes = _prefixes(state, module)
    names = [prefix.rstrip(".") for prefix in prefixes]
    if key:
        parts = ".".join(part for part in key.split(".") if part and part not in WRAPPERS)
        chosen = [prefix for prefix in prefixes if f".{parts}." in f".{prefix}"]
        prefixes = [prefix for prefix in chosen if prefix == f"{parts}."] or chosen
        if not prefixes:
            remedy = f"choose from {some(names)}" if any(names) else "leave out --checkpoint-key"
            raise UsageError(f"{file} has no such network under '{key}'", remedy)
    first, *others = (_tensors_under(state, prefix, module) for prefix in prefixes)
    shared = _needed(module).keys() & first.keys()
    if all(k in other and torch.equal(first[k], other[k]) for other in others for k in shared):
        return first  # the others are copies of it
    usual = [prefix for prefix in USUAL_KEYS if prefix in prefixes]
    if usual and is_in_use and not key:
        return _tensors_under(state, usual[0], module)
    raise UsageError(
        f"{file} holds several networks that fit ({some(names, 8)})",
        "name one with --checkpoint-key",
    )


def _misfits(module: nn.Module, state: State) -> list[str]:
    """Return the names of the module's tensors that `state` lacks, or has in another shape."""
    needed = _needed(module).items()
    return [key for key, t in needed if getattr(state.get(key), "shape", None) != t.shape]


def _converted_by_timm(module: nn.Module, state: State) -> State:
    """Return the tensors after timm's own conversion, if that resizes only position tables."""
    with suppress(Exception):  # it expects weights of its own architecture
        convert = sys.modules[type(module).__module__].checkpoint_filter_fn
        converted = convert({key: tensor.float() for key, tensor in state.items()}, module)
        resized = [k for k, t in converted.items() if t.numel() != state.get(k, t).numel()]
        if all("pos" in key for key in resized):
            return converted
    return state


def load_state(module: nn.Module, state: State, origin: object, name: str) -> list[str]:
    """Fill every layer of a module. Return the names of the unused tensors, but for a head's."""
    if _misfits(module, state):
        converted = _converted_by_timm(module, state)
        state = state if _misfits(module, converted) else converted
    misfits = _misfits(module, state)
    if misfits:
        key = next((key for key in misfits if "pos" not in key), misfits[0])
        found = f"has the shape {tuple(state[key].shape)}" if key in state else "is missing"
        raise FecamError(
            f"{origin} does not hold weights for {name}, as timm names its layers ('{key}' "
            f"{found}, and should be {tuple(module.state_dict()[key].shape)})",
            "name its architecture with --backbone, or export the network to ONNX",
        )
    unused = module.load_state_dict(state, strict=False).unexpected_keys
    return [key for key in unused if not (HEAD.match(key) or NO_WEIGHTS.search(key))]


def adapters(checkpoint: State, module: nn.Module) -> list[str]:
    """Return the names of the adapters and prompts anywhere in a checkpoint."""
    native = tuple(filter(ADAPTER.search, module.state_dict()))
    return [key for key in checkpoint if ADAPTER.search(key) and not key.endswith(native)]


def check_nothing_is_dropped(unused: list[str], file: Path, name: str) -> None:
    """Refuse weights that would change the features of the network that they were saved from."""
    dropped = list(dict.fromkeys(key.rpartition(".")[0] or key for key in unused))
    if dropped:
        raise FecamError(
            f"{file} has layers that {name} lacks ({some(dropped, 3)}), so its features would not "
            "be that network's",
            "name its architecture with --backbone, or export it to ONNX. If they are only a "
            "head, save the weights without them",
        )
