"""A run directory as a Python object that takes images."""

import io
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fecam_cli.commands.add import Added, add, gather
from fecam_cli.commands.remove import remove
from fecam_cli.data.catalog import find_images
from fecam_cli.data.folders import class_name
from fecam_cli.data.images import as_shown
from fecam_cli.data.samples import ImageBytes, Pixels, Sample, Samples
from fecam_cli.errors import FecamError
from fecam_cli.run.answers import Follower, Prediction
from fecam_cli.run.class_names import class_to_teach
from fecam_cli.run.contents import open_stats
from fecam_cli.run.directory import Run
from fecam_cli.run.plan import recovering
from fecam_cli.run.request import Request
from fecam_cli.settings import DEFAULT_RUN_DIR, Settings

PathLike = str | os.PathLike[str]
ImageLike = PathLike | bytes | bytearray | memoryview | BinaryIO | Image.Image | NDArray[np.uint8]
Images = ImageLike | Iterable[ImageLike]


def _listed(images: Images) -> list[Any]:
    """One image or path as a list of one. An array of four axes is a batch."""
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim == 4 else [images]
    single = str | os.PathLike | bytes | bytearray | memoryview | io.IOBase
    return (
        list(images)
        if isinstance(images, Iterable) and not isinstance(images, single)
        else [images]
    )


def _pixels(image: object, name: str, levels: str | None) -> Pixels:
    if isinstance(image, np.ndarray):
        has_channels = image.ndim == 3 and image.shape[2] in (1, 3, 4)
        if image.dtype != np.uint8 or not (image.ndim == 2 or has_channels) or not image.size:
            raise FecamError(
                f"{name} is an array of {image.dtype} with the shape {image.shape}: give uint8 "
                "pixels as (height, width), or as (height, width, channels) in RGB or RGBA"
            )
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, Image.Image):
        raise FecamError(
            f"{name} is of the type {type(image).__name__}: "
            "give a path, bytes, a PIL image or an array"
        )
    try:
        return as_shown(image, levels)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise FecamError(f"cannot read {name}: {error}") from error


class ImageClassifier:
    """The classifier in a run directory, which the first `add` starts.

    It answers from the run's latest classes, whoever taught them. It prints nothing, and may be
    called from several threads. Errors are `ValueError`s that name the cause and the remedy.

    The keywords mean what the flags of `fecam add` and `fecam predict` do. Those of the network and
    the method matter only to a new run, and are checked against an existing one by `add`.

    An image is a path, a binary file or its bytes, a PIL image, or a uint8 array in RGB order. The
    path of a folder stands for all the images in it.
    """

    def __init__(
        self,
        run_dir: PathLike = DEFAULT_RUN_DIR,
        *,
        backbone: str | None = None,
        checkpoint: PathLike | None = None,
        img_size: int | None = None,
        layers: str | None = None,
        method: str | None = None,
        rank: int | None = None,
        strictness: float | None = None,
        device: str | None = None,
    ) -> None:
        self._root = Path(run_dir).absolute()
        self._settings = Settings(
            backbone=backbone,
            checkpoint=None if checkpoint is None else os.fspath(Path(checkpoint).absolute()),
            img_size=img_size,
            layers=layers,
            method=method,
            rank=rank,
            strictness=strictness,
            device=device,
        )
        self._follower = Follower(self._request())

    def _request(self) -> Request:
        return Request(Run(self._root), self._settings)

    def _samples(self, images: Images, label: str, request: Request) -> Samples:
        samples, levels = list[Sample](), request.settings.levels
        if request.run.stats.exists() and label:
            with open_stats(request.run) as stats:
                levels = stats.header.settings.get("levels")
        elif not label:
            levels = self._follower.latest().encoder.network.preprocessing.levels
        for index, image in enumerate(_listed(images)):
            name = f"<image {index}>"
            image = image.read() if isinstance(image, io.BufferedIOBase | io.RawIOBase) else image
            if isinstance(image, str | os.PathLike):
                samples += find_images([Path(image)], request.settings)
            elif isinstance(image, bytes | bytearray | memoryview):
                samples.append(Sample(name, ImageBytes(bytes(image), name), ""))
            else:
                samples.append(Sample(name, _pixels(image, name, levels), ""))
        if label and not samples:
            raise FecamError(f"there are no images for '{label}'")
        return Samples.of([each._replace(label=class_name(label)) for each in samples])

    @property
    def classes(self) -> list[str]:
        """The names of the classes, in the order learned."""
        if not (request := self._request()).run.stats.exists():
            return []
        with recovering(request), open_stats(request.run) as stats:
            return stats.header.class_names

    def add(self, images: Images, label: str | None = None, *, adapt: bool = False) -> list[Added]:
        """Learn images of one class, or without a `label`, folders of class folders and lists.

        Returns what `fecam add --json` prints, as objects. `adapt` is for a run's first images.
        """
        request = replace(self._request(), flags=replace(self._settings, adapt=adapt or None))
        with recovering(request):
            if label is not None:
                return add(
                    request, self._samples(images, class_to_teach(label, self.classes), request)
                )
            if not (paths := _listed(images)) or not all(
                isinstance(p, str | os.PathLike) for p in paths
            ):
                raise FecamError("these are not folders or lists: name their class with `label`")
            return add(request, gather(list(map(Path, paths)), None, request))

    def remove(self, images: Images, label: str) -> None:
        """Unlearn these images of that class."""
        with recovering(request := self._request()):
            remove(request, label, self._samples(images, _checked(label), request))

    def predict(self, images: Images, top: int = 3) -> list[Prediction]:
        """For each image, its `label`, `confidence`, `unknown` and `top` classes."""
        if not isinstance(top, int | np.integer) or top < 1:
            raise FecamError(f"top must be a whole number from 1 up, not {top!r}")
        with recovering(request := self._follower.request):
            if not (samples := self._samples(images, "", request)):
                return []
            strict = replace(request.settings, skip_broken=None)  # so that answers line up
            return self._follower.latest().predict(samples, strict, top)


def _checked(label: object) -> str:
    if not (isinstance(label, str) and label.strip()):
        raise FecamError(f"a label must be a name, and not {label!r}")
    return label
