"""timm's architectures, with their own weights or those in a local file."""

import logging
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from timm.models.resnet import ResNet
from torch import Tensor, nn

from fecam_cli.errors import UsageError
from fecam_cli.features import architectures, checkpoints, pooling
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.backbones.hub import from_hub, revision_of
from fecam_cli.features.choice import Choice
from fecam_cli.features.torch_files import read_values
from fecam_cli.features.torchvision_names import with_timms_names
from fecam_cli.records import MEAN, PAPER_VIT, STEM_POOLS, TOKEN, Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

SMALL_STEM_SIZE = 32  # the default input of a ResNet with a 3x3 stem: CIFAR's
# The files that timm prefers to the pickles of these names.
_SAFETENSORS_OF = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


def _cached_weights(name: str, revision: str | None) -> str | None:
    """Return the file in the hub's cache that timm would load for this name, if it is there."""
    config = architectures.timm_config(name)
    if not config.hf_hub_id:
        return None
    named = config.hf_hub_filename or "pytorch_model.bin"
    # A repository may hold the weights of several networks, so no other file will do.
    for filename in (_SAFETENSORS_OF.get(named, re.sub(r"\.bin$", ".safetensors", named)), named):
        file = try_to_load_from_cache(config.hf_hub_id, filename, revision=revision)
        if isinstance(file, str):
            return file
    return None


def _with_own_weights(name: str, size: int, revision: str | None, cached: bool) -> nn.Module:
    """Build a network with its weights from the hub, or from the hub's cache alone."""
    overlay: dict[str, object] = {}
    if cached:
        file = _cached_weights(name, revision)
        if file is None:
            raise FileNotFoundError(f"{name} is not in the cache")
        overlay = {"file": file, "custom_load": False}
    elif revision:
        config = architectures.timm_config(name)
        # timm resets `custom_load` when it is given a repository.
        overlay = {"hf_hub_id": f"{config.hf_hub_id}@{revision}", "custom_load": config.custom_load}
    return architectures.build(name, size, pretrained=True, pretrained_cfg_overlay=overlay)


def _choose_pooling(
    name: str, state: checkpoints.State, values: dict[str, Any], choice: Choice, settings: Settings
) -> str:
    """Return the pooling of a ViT: as it is asked for, as the run has it, or as its file tells."""
    file, in_use = Path(str(choice.file)), choice.in_use
    if settings.pooling == TOKEN and "cls_token" not in state:
        raise UsageError(f"{file} has no class token", "leave out --pooling")
    if settings.pooling:
        return settings.pooling
    if in_use:
        return in_use.pooling or TOKEN
    found = pooling.pooling_in(state, values, file, name.partition(".")[0])
    if found:
        return found
    if choice.name == PAPER_VIT:  # the file is a copy of the paper's weights
        return TOKEN
    raise UsageError(
        f"{file} does not say whether its feature is the class token or the mean of the patches",
        "give --pooling token, as most ViTs have it, or --pooling mean",
    )


def _size_in_training(state: checkpoints.State, module: Any, file: Path) -> int | None:
    """Return the side of the images that a ViT was trained on, if it is not that of `module`."""
    saved, own = state.get("pos_embed"), getattr(module, "pos_embed", None)
    if saved is None or not isinstance(own, Tensor) or saved.shape == own.shape:
        return None
    rows = getattr(getattr(module, "patch_embed", None), "grid_size", None)
    if rows and saved.ndim == own.ndim == 3:
        patches = saved.shape[1] - own.shape[1] + math.prod(rows)
        if patches > 0 and math.isqrt(patches) ** 2 == patches:
            return math.isqrt(patches) * int(module.patch_embed.patch_size[0])
    raise UsageError(
        f"{file} was trained on images of another size", "give the side to use with --img-size"
    )


def _from_file(
    name: str, file: Path, own: Preprocessing, choice: Choice, settings: Settings
) -> Backbone:
    """Load a timm architecture from a user's checkpoint. `own` is its default preprocessing."""
    preprocessing, stem = architectures.adjusted(own, settings), None
    module = architectures.build(name, preprocessing.size)
    values, key, in_use = read_values(file), settings.checkpoint_key, choice.in_use
    whole_file = with_timms_names(checkpoints.tensors_among(values), module, name.partition(".")[0])
    state = checkpoints.find_network(whole_file, module, key, file, in_use is not None)

    pooled_by, options = None, {}
    if pooling.has_a_choice(module) and "patch_embed.proj.weight" in state:
        pooled_by = _choose_pooling(name, state, values, choice, settings)
        options = pooling.timm_options(pooled_by, state)
        if options:
            module = architectures.build(name, preprocessing.size, **options)

    first_filter = state.get("conv1.weight")
    has_small_stem = first_filter is not None and first_filter.shape[1:] == (3, 3, 3)
    if isinstance(module, ResNet) and has_small_stem:
        small = settings.over(Settings(img_size=SMALL_STEM_SIZE))
        preprocessing = architectures.adjusted(own, small)
        asked = (stem for stem, pool in STEM_POOLS.items() if pool == settings.stem_pool)
        stem = next(asked, architectures.paper_stem(preprocessing.size))
        module = architectures.build(name, preprocessing.size, stem)
        if not (choice.recorded or (settings.stem_pool and settings.img_size)):
            log.info(
                "%s has a 3x3 stem: taking images of %d pixels, with %s max-pool after it. Set "
                "--img-size, --stem-pool and --pixel-norm as they were in its training",
                file,
                preprocessing.size,
                "no" if stem == "small" else "a",
            )
    unused = checkpoints.load_state(module, state, file, name)
    if not choice.recorded:  # a run goes on with the network that it was made with
        unused += checkpoints.adapters(whole_file, module)
        checkpoints.check_nothing_is_dropped(unused, file, name)
    if not (settings.img_size or (in_use and in_use.preprocessing.size == preprocessing.size)):
        size = _size_in_training(state, module, file)
        if size:
            log.info("%s was trained on images of %d pixels, so it gets those", file, size)
            return _from_file(name, file, own, choice, replace(settings, img_size=size))
    mean = MEAN if pooled_by == MEAN else None
    return Backbone.of(
        name, module, preprocessing, file=str(file), key=key, stem=stem, pooling=mean
    )


def matches(name: str) -> bool:
    return True


def load(choice: Choice, settings: Settings) -> Backbone:
    """Load a timm network, with local weights or its own."""
    name = architectures.exact_name(str(choice.name))
    own = architectures.keeping_small_images_whole(architectures.timm_preprocessing(name, settings))
    if choice.file:
        return _from_file(name, choice.file, own, choice, settings)
    if not architectures.timm_config(name).has_weights:
        raise UsageError(
            f"timm has no weights for {name}",
            f"give some with --checkpoint, or make them with `fecam train-base --backbone {name}`",
        )
    preprocessing, pinned = architectures.adjusted(own, settings), choice.revision_of(name)
    module = from_hub(name, partial(_with_own_weights, name, preprocessing.size, pinned), pinned)
    revision = pinned or revision_of(_cached_weights(name, None))
    return Backbone.of(name, module, preprocessing, revision=revision)
