"""Hugging Face vision models, named `hf:NAME`, through transformers."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from PIL import Image
from torch import Tensor, nn

from fecam_cli.data.images import prepare
from fecam_cli.errors import FecamError, MissingExtraError, UsageError, first_line
from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone, refuse_local_weights
from fecam_cli.features.backbones.hub import DownloadError, from_hub, revision_of
from fecam_cli.features.choice import Choice
from fecam_cli.features.graphs import is_installed
from fecam_cli.features.local_files import AdapterError, check_is_no_adapter, digest_files
from fecam_cli.records import HUGGING_FACE, MEAN, Preprocessing
from fecam_cli.settings import Settings

_BICUBIC = 3  # Pillow's number for it


class Pooled(nn.Module):
    """A transformers model's pooled output, else its class token or its `mean` over all places."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.mean = model, False
        takes = inspect.signature(model.forward).parameters
        self.resizes, self.shuffles = "interpolate_pos_encoding" in takes, "noise" in takes
        if self.shuffles:  # a masked autoencoder, which is to see every patch
            model.config.mask_ratio = 0.0

    def output(self, images: Tensor, **options: Any) -> Any:
        """Return the model's whole output, at any input size and with no patch masked."""
        config = self.model.config
        if self.resizes and images.shape[-1] != getattr(config, "image_size", images.shape[-1]):
            options["interpolate_pos_encoding"] = True
        if self.shuffles:
            patches = (images.shape[-1] // config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(
                images.shape[0], -1
            )
        return self.model(pixel_values=images, **options)

    def forward(self, images: Tensor) -> Tensor:
        return self._pooled(self.output(images))

    def with_hidden_states(self, images: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the features, and the outputs of the stem and of each layer."""
        output = self.output(images, output_hidden_states=True)
        return self._pooled(output), output.hidden_states

    def _pooled(self, output: Any) -> Tensor:
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        states = output.last_hidden_state  # (N, tokens, D), or a map (N, D, height, width)
        if not self.mean:
            return states[:, 0]
        return states.mean(1) if states.ndim == 3 else states.mean((2, 3))


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    """Return what the settings of an image processor mean in most processors."""

    def side(size: Any) -> int:
        if isinstance(size, int):
            return size
        return size.get("shortest_edge") or size.get("height", 224)

    own = config.get("size") or 224
    resize = size = side(own)
    squash = not isinstance(own, int) and not own.get("shortest_edge")
    if config.get("do_center_crop") and config.get("crop_size"):
        size = side(config["crop_size"])
    elif config.get("crop_pct"):  # ConvNeXt's processor crops below 384, and squashes from there
        resize, squash = (int(size / config["crop_pct"]), squash) if size < 384 else (size, True)
    normalized = config.get("do_normalize") and config.get("image_mean") is not None
    mean, std = (config["image_mean"], config["image_std"]) if normalized else (0.0, 1.0)
    return Preprocessing(
        size=size,
        resize=resize,
        squash=squash,
        interpolation="bicubic" if config.get("resample") == _BICUBIC else "bilinear",
        mean=tuple(np.resize(mean, 3).astype(float).tolist()),
        std=tuple(np.resize(std, 3).astype(float).tolist()),
        bgr=config.get("do_flip_channel_order") or None,
    )


def _agrees(own: Preprocessing, processor: Any) -> bool:
    """Return whether our pixels are the processor's, on ramps that show other crops or colours."""
    down, across = np.mgrid[0 : 1 : own.resize * 2j, 0 : 1 : own.resize * 3j]
    ramps = (255 * np.stack([across, down, (1 + across * down) / 4], axis=-1)).astype(np.uint8)
    theirs = processor(images=Image.fromarray(ramps), return_tensors="pt")["pixel_values"]
    ours = architectures.Normalize(own)(torch.from_numpy(prepare(ramps, own))[None])
    # Libraries round differently, in a level and in the place of the crop.
    tolerance = (1 / 255 + 0.5 / own.resize) / min(own.std)
    return theirs.shape == ours.shape and bool(
        (theirs - ours).abs().mean((0, 2, 3)).max() < tolerance
    )


def _check(
    name: str, module: Pooled, own: Preprocessing, processor: Any, settings: Settings
) -> None:
    """Refuse a model whose features would not be those of its own pipeline, and set its pooling."""
    if not (settings.resize and settings.pixel_norm) and not _agrees(own, processor):
        raise FecamError(
            f"fecam cannot prepare images as the {type(processor).__name__} of {name} does",
            "choose another model, or prepare them another way with --resize and --pixel-norm",
        )
    images = torch.rand(1, 3, own.size, own.size, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            first, second = module.output(images), module.output(images)
        states = first.last_hidden_state
    except Exception as error:
        raise FecamError(
            f"{name} gives no features for an image alone ({first_line(error)})",
            "choose a vision model",
        ) from error
    if not torch.allclose(states, second.last_hidden_state, 1e-3, 1e-4):
        raise FecamError(f"{name} gives other features at each run", "choose another model")
    names = " ".join(key for key, _ in module.named_parameters())
    has_token = states.ndim == 3 and ("cls_token" in names or "class_embedding" in names)
    module.mean = getattr(first, "pooler_output", None) is None and not has_token


def _from_transformers(name: str, revision: str | None, cached: bool) -> tuple[Pooled, Any]:
    """Load a model and its image processor from a folder, the hub, or the hub's cache alone."""
    try:
        import transformers
    except ImportError:
        raise MissingExtraError(f"The backbone hf:{name}", "hf") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: Any = {"trust_remote_code": False, "local_files_only": cached}
    if revision:
        options["revision"] = revision
    processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
    model, report = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **options
    )
    model = getattr(model, "vision_model", model)  # CLIP and its kin also have a text tower
    if any(not key.startswith("pooler.") for key in report["missing_keys"]):
        raise FecamError(f"hf:{name} lacks weights for some of its layers", "choose another model")
    if getattr(getattr(model, "pooler", None), "dense", None) is not None:
        model.pooler = None  # a ViT's tanh layer is untrained or task-bound: take the class token
    return Pooled(model).eval(), processor


def matches(name: str) -> bool:
    return name.startswith(HUGGING_FACE)


def _from_folder(folder: Path) -> tuple[Pooled, Any]:
    """Load a model and its image processor from a folder, without asking the hub."""
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}", "check the path after hf:")
    try:
        return _from_transformers(str(folder), None, cached=True)
    except (FecamError, MemoryError):
        raise
    except Exception as error:  # each file format has errors of its own
        check_is_no_adapter(folder)
        raise FecamError(
            f"cannot load {HUGGING_FACE}{folder} ({first_line(error)})",
            "save both the model and its image processor there, with save_pretrained",
        ) from error


def _is_adapter_on_hub(repository: str, revision: str | None) -> bool:
    try:
        hf_hub_download(repository, "adapter_config.json", revision=revision)
    except Exception:  # each HTTP library has errors of its own
        return False
    return True


def _from_repository(repository: str, revision: str | None) -> tuple[Pooled, Any]:
    """Load a model and its image processor from the hub or its cache."""
    name = HUGGING_FACE + repository
    try:
        return from_hub(name, partial(_from_transformers, repository, revision), revision)
    except DownloadError as error:
        if not error.is_transient and _is_adapter_on_hub(repository, revision):
            raise AdapterError(name) from error
        raise


def load(choice: Choice, settings: Settings) -> Backbone:
    """Load `hf:NAME` from the hub, or `hf:FOLDER`."""
    refuse_local_weights(choice.file)
    name, folder = str(choice.name), choice.folder
    config_file: object
    if folder:
        name = f"{HUGGING_FACE}{folder}"
        if not (choice.in_use or is_installed("peft")):
            check_is_no_adapter(folder)  # transformers would fail, or silently leave it out
        module, processor = _from_folder(folder)
        config_file, revision = folder / "config.json", None
    else:
        repository, pinned = name.removeprefix(HUGGING_FACE), choice.revision_of(name)
        module, processor = _from_repository(repository, pinned)
        config_file = try_to_load_from_cache(repository, "config.json", revision=pinned)
        revision = revision_of(config_file)
    own = _preprocessing(processor.to_dict())
    if choice.recorded:  # a run goes on with the network that it was made with
        module.mean = choice.recorded.pooling == MEAN
    else:
        _check(name, module, own, processor, settings)
    return Backbone.of(
        name,
        module,
        architectures.adjusted(architectures.keeping_small_images_whole(own), settings),
        architecture=f"{HUGGING_FACE}{digest_files([Path(str(config_file))])}",
        pooling=MEAN if module.mean else None,
        revision=revision,
    )
