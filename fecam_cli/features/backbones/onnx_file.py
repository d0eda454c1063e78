"""A network from any framework, as an ONNX file. ONNX Runtime runs it on the CPU."""

import logging
import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli.errors import FecamError, MissingExtraError, UsageError, first_line, some
from fecam_cli.features import architectures
from fecam_cli.features.backbone import Backbone
from fecam_cli.features.choice import Choice
from fecam_cli.features.onnx_scaling import expected_norm
from fecam_cli.features.runtime import open_session
from fecam_cli.records import MEAN, ONNX, Network, Preprocessing, digest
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
        self.takes_mean = False  # of an output of tokens, and not the first of them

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

    def example_output(self, size: int) -> Any:
        """Return the graph's raw output for one plain image of this side."""
        return self.run(torch.ones(1, 3, size, size))

    def forward(self, images: Tensor) -> Tensor:
        output = self.run(images)
        axes = self.averaged_axes(output.ndim)
        output = output.mean(axes) if axes else output
        return torch.from_numpy(output[:, 0] if output.ndim == 3 else output)

    def averaged_axes(self, ndim: int) -> tuple[int, ...]:
        """Return the axes over which an output with so many is averaged."""
        if ndim == 4:  # a map, with its channels where the input has them
            return (1, 2) if self.channels_last else (2, 3)
        return (1,) if ndim == 3 and self.takes_mean else ()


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


def _check_output(session: Session, output: Any, file: Path, is_named: bool) -> None:
    """Refuse an `output` for one image that is no feature, or a map that would be misread."""
    shape = output.shape[1:]
    is_softmax = output.min() >= 0 and abs(output.sum() - 1) < 1e-3
    if is_softmax or shape == (1000,) or session.output.lower() in SCORES:
        cause = f"the output '{session.output}' of {file} looks like class scores"
        if not is_named:
            raise UsageError(
                f"{cause}, which make poor features",
                "export the network without its head, or take them all the same with "
                f"--checkpoint-key {shlex.quote(session.output)}",
            )
        log.info("Taking what was named, though %s", cause)
    if len(shape) == 3:
        height, width, channels = shape if session.channels_last else (*shape[1:], shape[0])
        if height != width and channels in (height, width):
            raise FecamError(
                f"{file} gives a map of {shape}, whose channels are not where its input has them",
                "export it with the mean over that map as its output",
            )


def _choose_pooling(
    output: Any, file: Path, in_use: Network | None, asked: str | None
) -> str | None:
    """Return `Network.pooling` for a graph that gives this `output` for one image."""
    if output.ndim != 3:
        if asked:
            raise UsageError(f"{file} gives no tokens to pool", "leave out --pooling")
        return None
    if asked:
        return MEAN if asked == MEAN else None
    if in_use:
        return in_use.pooling
    tokens = output.shape[1]
    if math.isqrt(tokens) ** 2 == tokens:  # a square of patches, with no class token before them
        return MEAN
    raise UsageError(
        f"{file} gives {tokens} tokens for an image, and does not say which is its feature",
        "give --pooling token for the first, as most ViTs have it, or --pooling mean",
    )


def _choose_norm(session: Session, file: Path, size: int) -> str:
    """Return the `--pixel-norm` that the graph shows, or raise the question for it."""
    if session.dtype is np.uint8:
        return "bytes"
    sides = (size, size, 3) if session.channels_last else (3, size, size)
    example = np.zeros((session.batch_size or 1, *sides), session.dtype)
    found = expected_norm(file, session.input.name, example)
    if found is None:
        raise UsageError(
            f"{file} does not show which pixels it was trained on",
            "give --pixel-norm imagenet for most networks from PyTorch, half for pixels from -1 to "
            "1, none for 0 to 1, or bytes for 0 to 255",
        )
    log.info("%s rescales its pixels itself, so it gets them with --pixel-norm %s", file, found)
    return found


def matches(name: str) -> bool:
    return name == ONNX


def load(choice: Choice, settings: Settings) -> Backbone:
    """Open a user's ONNX file, and find out or ask how it takes its pixels and gives features."""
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
    in_use = choice.in_use
    if in_use and not settings.pixel_norm:
        mean, std = in_use.preprocessing.mean, in_use.preprocessing.std
    else:
        mean, std = pixel_norm(settings.pixel_norm or _choose_norm(session, file, size))
    own = Preprocessing(size=size, resize=int(size / DEFAULT_CROP), mean=mean, std=std)
    how = architectures.adjusted(architectures.keeping_small_images_whole(own), settings)

    if in_use and in_use.key != settings.checkpoint_key:  # nothing is settled for another output
        in_use = None
    output = session.example_output(size)
    log.debug("The features come from the output '%s' of %s", session.output, output.shape[1:])
    if not in_use:
        _check_output(session, output, file, is_named=bool(settings.checkpoint_key))
        log.info(
            "%s gets %d pixels, cropped from %d: set --img-size and --resize as in its training",
            *(file, how.size, how.resize),
        )
    pooling = _choose_pooling(output, file, in_use, settings.pooling)
    session.takes_mean = pooling == MEAN
    network = Network(
        name=ONNX,
        file=str(file),
        weights=str(choice.weights),
        tensors=digest(choice.files, session.output),
        preprocessing=how,
        key=settings.checkpoint_key,
        pooling=pooling,
    )
    return Backbone(session, network, needs=Settings(device="cpu", amp=False))
