"""timm's architectures, with their own weights or those in a local file."""

import logging
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from timm.models.resnet import ResNet
from torch import Tensor, nn

from fecam_cli.errors import UsageError
from fecam_cli.features import architectures, checkpoints
from fecam_cli.features.backbones.base import Backbone
from fecam_cli.features.backbones.hub import from_hub
from fecam_cli.features.choice import Choice
from fecam_cli.records import STEM_POOLS, Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

SMALL_STEM_SIZE = 32  # the default input of a ResNet with a 3x3 stem: CIFAR's


def _with_own_weights(name: str, size: int, cached: bool) -> nn.Module:
    if not cached:
        return architectures.build(name, size, pretrained=True)
    config = architectures.timm_config(name)
    names = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")
    files = (try_to_load_from_cache(config.hf_hub_id, each) for each in names)
    overlay = {"file": next(file for file in files if isinstance(file, str)), "custom_load": False}
    return architectures.build(name, size, pretrained=True, pretrained_cfg_overlay=overlay)


def _from_file(
    name: str, file: Path, own: Preprocessing, choice: Choice, settings: Settings
) -> Backbone:
    how, stem, key = architectures.adjusted(own, settings), None, settings.checkpoint_key
    module = architectures.build(name, how.size)
    state = checkpoints.find_network(whole := checkpoints.read_state(file), module, key, file)
    first = state.get("conv1.weight")
    if isinstance(module, ResNet) and first is not None and first.shape[1:] == (3, 3, 3):
        how = architectures.adjusted(own, settings.over(Settings(img_size=SMALL_STEM_SIZE)))
        asked = (stem for stem, pool in STEM_POOLS.items() if pool == settings.stem_pool)
        stem = next(asked, architectures.paper_stem(how.size))
        module = architectures.build(name, how.size, stem)
        if not (choice.recorded or (settings.stem_pool and settings.img_size)):
            log.info(
                "%s has a 3x3 stem: taking images of %d pixels, with %s max-pool after it. Set "
                "--img-size, --stem-pool and --pixel-norm as they were in its training",
                file,
                how.size,
                "no" if stem == "small" else "a",
            )
    unused = checkpoints.load_state(module, state, file, name)
    if not choice.recorded:  # a run goes on with the network that it was made with
        checkpoints.check_nothing_is_dropped(
            unused + checkpoints.adapters(whole, module), file, name
        )
        theirs, ours = state.get("pos_embed"), getattr(module, "pos_embed", None)
        if theirs is not None and isinstance(ours, Tensor) and theirs.shape != ours.shape:
            log.warning(
                "%s was trained on images of another size, and is resized for %d pixels: "
                "--img-size sets that",
                file,
                how.size,
            )
    return Backbone.of(name, module, how, file=str(file), key=key, stem=stem)


def matches(name: str) -> bool:
    return True


def load(choice: Choice, settings: Settings) -> Backbone:
    name = architectures.exact_name(str(choice.name))
    own = architectures.keeping_small_images_whole(architectures.timm_preprocessing(name, settings))
    if choice.file:
        return _from_file(name, choice.file, own, choice, settings)
    if not architectures.timm_config(name).has_weights:
        raise UsageError(
            f"timm has no weights for {name}: give some with --checkpoint, "
            f"or make them with `fecam train-base --backbone {name}`"
        )
    how = architectures.adjusted(own, settings)
    module = from_hub(name, lambda cached: _with_own_weights(name, how.size, cached))
    return Backbone.of(name, module, how)
