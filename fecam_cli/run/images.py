"""From images in the forms that `Run` takes to samples."""

import io
import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fecam_cli.command_settings import NO_TABLE
from fecam_cli.data.catalog import find_images, has_columns, labelled_images
from fecam_cli.data.folders import is_image_name
from fecam_cli.data.images import as_shown
from fecam_cli.data.samples import ImageBytes, Pixels, Sample, Samples
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.run.arguments import PathLike
from fecam_cli.settings import COLUMNS, Settings

log = logging.getLogger(__name__)

ImageLike = PathLike | bytes | bytearray | memoryview | BinaryIO | Image.Image | NDArray[np.uint8]
Images = ImageLike | Iterable[ImageLike]


def as_iterable(images: Images) -> Iterable[Any]:
    """Return the images as an iterable, even if there is just one. Four axes are a batch."""
    if isinstance(images, np.ndarray):
        return images if images.ndim == 4 else [images]
    if isinstance(images, Mapping):
        raise UsageError("the images are in a dictionary", "give a list, and one class at a time")
    single = str | os.PathLike | bytes | bytearray | memoryview | io.IOBase
    return images if isinstance(images, Iterable) and not isinstance(images, single) else [images]


def as_list(images: Images) -> list[Any]:
    return list(as_iterable(images))


def paths_among(images: Sequence[Any]) -> list[Path]:
    return [Path(image) for image in images if isinstance(image, str | os.PathLike)]


def refuse_idle_columns(flags: Settings, paths: Iterable[Path]) -> None:
    """Refuse flags that name columns, if none of these inputs is a table."""
    if flags.given(*COLUMNS) and not any(map(has_columns, paths)):
        NO_TABLE.refuse(flags)


def _pixels(image: object, name: str, levels: str | None) -> Pixels:
    """Return an array or a PIL image as a viewer would show it."""
    if isinstance(image, np.ndarray):
        has_channels = image.ndim == 3 and image.shape[2] in (1, 3, 4)
        if image.dtype != np.uint8 or not (image.ndim == 2 or has_channels) or not image.size:
            raise FecamError(
                f"{name} is an array of {image.dtype} with the shape {image.shape}",
                "give uint8 pixels as (height, width), or as (height, width, channels) "
                "in RGB or RGBA",
            )
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, Image.Image):
        raise FecamError(
            f"{name} is of the type {type(image).__name__}",
            "give a path, bytes, a PIL image or an array",
        )
    try:
        return as_shown(image, levels)
    except (OSError, ValueError) as error:  # Pillow reads a file only now
        raise FecamError(f"cannot read {name}: {error}") from error


def each_sample(images: Iterable[Any], settings: Settings, lenient: bool) -> Iterator[Sample]:
    """Yield a sample with no label for each image, and for each image in a folder or a list.

    If `lenient`, a path that gives no image is yielded too, and then counts as a broken one.
    """
    for index, image in enumerate(images):
        name = f"<image {index}>"
        if isinstance(image, io.BufferedIOBase | io.RawIOBase):
            image = image.read()
        if isinstance(image, bytes | bytearray | memoryview):
            yield Sample(name, ImageBytes(bytes(image), name), "")
        elif not isinstance(image, str | os.PathLike):
            yield Sample(name, _pixels(image, name, settings.levels), "")
        else:
            try:
                yield from find_images([Path(image)], settings)
            except FecamError:
                if not lenient:
                    raise
                yield Sample(str(image), Path(image), "")


def unlabelled_samples(images: Sequence[Any], settings: Settings, lenient: bool) -> list[Sample]:
    """Return `each_sample` as a list. Among several folders, an empty one is no error."""
    paths = paths_among(images)
    if paths and len(paths) == len(images) and not lenient:
        return find_images(paths, settings)
    return list(each_sample(images, settings, lenient))


def samples_of_class(images: Sequence[Any], name: str, settings: Settings) -> Samples:
    """Return all these images as samples of one class."""
    samples = unlabelled_samples(images, settings, lenient=False)
    if not samples:
        raise FecamError(f"there are no images for '{name}'")
    named = set(paths_among(images))
    files = [sample.image for sample in samples if isinstance(sample.image, Path)]
    inner_folders = {file.parent for file in files if named.isdisjoint((file, file.parent))}
    if inner_folders:
        log.warning(
            "'%s' also takes the images in the folders %s", name, some(sorted(inner_folders))
        )
    return Samples.of([sample._replace(label=name) for sample in samples])


def samples_by_folder(images: Sequence[Any], settings: Settings) -> Samples:
    """Return the samples in folders of class folders, or in lists with labels."""
    paths = paths_among(images)
    if not paths or len(paths) < len(images):
        raise UsageError("these are not folders or lists", "name their class with --label")
    samples: list[Sample] = []
    for path in dict.fromkeys(paths):
        if path.is_file() and is_image_name(path.name):
            command = f"fecam add --label NAME {shlex.quote(str(path))}"
            raise UsageError(f"{path} is a file", f"name its class with `{command}`")
        found = labelled_images(path, "train", settings)
        if shared := {each.label for each in samples} & {each.label for each in found}:
            raise UsageError(
                f"more than one of these folders has {some(sorted(shared))}",
                "if they are the same classes, add the folders one after the other",
            )
        samples += found
    return Samples.of(samples)
