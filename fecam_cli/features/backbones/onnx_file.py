"""A network from any framework, as an ONNX file. ONNX Runtime runs it on the CPU."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.errors import FecamError, MissingExtraError, UsageError, first_line, some
from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.runtime import open_session
from fecam_cli.records import ONNX, Network, Preprocessing, digest
from fecam_cli.settings import Settings, pixel_norm

log = logging.getLogger(__name__)

TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}
DEFAULT_SIZE, DEFAULT_CROP = 224, 0.875
SCORES = ("logits", "probs", "probabilities", "predictions", "scores", "softmax")


class Session(nn.Module):
    """One output of a graph with one input, pooled into a vector for each image."""

    def __init__(self, session: Any, file: Path, key: str | None) -> None:
        super().__init__()
        (self.input, *others), self.session = session.get_inputs(), session
        shape = [side if isinstance(side, int) and side > 0 else None for side in self.input.shape]
        self.dtype = TYPES.get(self.input.type.removeprefix("tensor(").removesuffix(")"))
        self.channels_last = shape[3:] == [3] and shape[1] != 3
        takes_images = len(shape) == 4 and (self.channels_last or shape[1] in (3, None))
        if others or not self.dtype or not takes_images:
            found = ", ".join(f"{each.name} {each.shape}" for each in session.get_inputs())
            raise FecamError(
                f"{file} takes {found}, and not one batch of colour images",
                "export it with the one input (N, 3, side, side) or (N, side, side, 3)",
            )
        self.batch_size = shape[0]
        self.sides = set(filter(None, shape[1:3] if self.channels_last else shape[2:]))
        names = [each.name for each in session.get_outputs()]
        if key not in names and (key or len(names) > 1):
            raise UsageError(
                f"{file} has the outputs {some(names, 10)}",
                "name the one with the features with --checkpoint-key",
            )
        self.output = key or names[0]

    def run(self, images: Tensor) -> Any:
        """Return the graph's raw output. A graph with a fixed batch size gets padded batches."""
        batch = (images.permute(0, 2, 3, 1) if self.channels_last else images).numpy()
        batch = batch.round().clip(0, 255) if self.dtype is np.uint8 else batch
        step, outputs = self.batch_size or len(batch), []
        for part in np.split(batch.astype(self.dtype, order="C"), range(step, len(batch), step)):
            filled = part if len(part) == step else np.resize(part, (step, *part.shape[1:]))
            try:
                (output,) = self.session.run([self.output], {self.input.name: filled})
            except Exception as error:  # ONNX Runtime's errors have no common base
                raise FecamError(
                    f"ONNX Runtime cannot run the network on {filled.shape} ({first_line(error)})",
                    "change --img-size or --batch-size",
                ) from error
            if np.ndim(output) < 2 or len(output) != step:
                raise FecamError(
                    f"the network gives {np.shape(output)} for {step} images",
                    "export it with a row of features for each image",
                )
            outputs.append(output[: len(part)])
        joined = np.concatenate(outputs, dtype=np.float32)
        return joined[..., 0] if joined.shape[2:] == (1,) else joined

    def forward(self, images: Tensor) -> Tensor:
        output = self.run(images)
        if output.ndim == 4:  # a map, with its channels where the input has them
            output = output.mean((1, 2) if self.channels_last else (2, 3))
        return torch.from_numpy(output[:, 0] if output.ndim == 3 else output)


def _open(file: Path) -> Any:
    try:
        return open_session(file)
    except ImportError:
        raise MissingExtraError("An ONNX backbone", "onnx") from None
    except Exception as error:
        raise FecamError(
            f"ONNX Runtime cannot load {file} ({first_line(error)})",
            "export it again, and keep any file of weights beside it",
        ) from error


def _say_what_is_assumed(session: Session, how: Preprocessing, norm: str, file: Path) -> None:
    """Tell the user how images are prepared, and warn if the output looks like class scores."""
    output = session.run(torch.ones(1, 3, how.size, how.size))
    shape, is_softmax = output.shape, output.min() >= 0 and abs(output.sum() - 1) < 1e-3
    part = {3: "the first token of ", 4: "the mean over the map of "}.get(len(shape), "")
    log.info(
        "%s gets %d pixels, cropped from %d, with --pixel-norm %s: set --img-size, --resize and "
        "--pixel-norm as in its training",
        *(file, how.size, how.resize, norm),
    )
    log.debug("The features are %sits output '%s' of %s", part, session.output, shape[1:])
    if is_softmax or shape[1:] == (1000,) or session.output.lower() in SCORES:
        log.warning(
            "'%s' looks like class scores: export the network without its head", session.output
        )


def matches(name: str) -> bool:
    return name == ONNX


def load(choice: Choice, settings: Settings) -> Backbone:
    """Open a user's ONNX file, with ImageNet's preprocessing unless the settings name another."""
    file = choice.file
    if file is None:
        raise UsageError("no ONNX file is named", "name it, as in --backbone network.onnx")
    if settings.amp or settings.compile:
        raise UsageError(
            "an ONNX backbone runs as it was exported", "leave out --amp and --compile"
        )
    session = Session(_open(file), file, settings.checkpoint_key)
    size = settings.img_size or max(session.sides, default=DEFAULT_SIZE)
    if session.sides - {size}:
        raise UsageError(
            f"{file} takes {session.input.shape}, and not squares of {size} pixels",
            "leave out --img-size, or export it for that size",
        )
    norm = settings.pixel_norm or ("bytes" if session.dtype is np.uint8 else "imagenet")
    mean, std = pixel_norm(norm)
    own = Preprocessing(size=size, resize=int(size / DEFAULT_CROP), mean=mean, std=std)
    how = architectures.adjusted(architectures.keeping_small_images_whole(own), settings)
    if not choice.recorded:
        _say_what_is_assumed(session, how, norm, file)
    network = Network(
        name=ONNX,
        file=str(file),
        weights=str(choice.weights),
        tensors=digest(choice.files, session.output),
        preprocessing=how,
        key=settings.checkpoint_key,
    )
    return Backbone(session, network, needs=Settings(device="cpu", amp=False))
