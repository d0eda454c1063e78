"""From an image file or array to the pixels that a network takes. Safe to call from threads."""

import hashlib
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import (
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from fecam_cli.data.samples import ImageFile, ImageSource, Pixels
from fecam_cli.errors import FecamError, MissingExtraError, first_line
from fecam_cli.limits import MAX_PIXELS
from fecam_cli.records import Preprocessing
from fecam_cli.settings import WHOLE_RANGE

# Pillow knows more formats, but some are read by other programs, as EPS is by Ghostscript.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "HEIF")
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
UNREADABLE_TIFF = (
    "it is a damaged TIFF, or has more than four bands or an unusual type of level: "
    "save the bands to use as 8-bit RGB, or as 16-bit or float32 gray"
)
USUAL_LEVELS = (0.5, 99.5)  # the percentiles outside which levels are outliers
FEWEST_LEVELS = 32  # of 256, below which a deep image counts as nearly flat
LEAST_AREA, MILD_AREA = 0.08, 0.7  # of an image, in a random crop
LONGEST_RATIO = 32  # of an image that is resized in full before it is cropped
# A draft is made of JPEGs with more pixels, and has so many times the side that is needed.
DRAFT_PIXELS, DRAFT_MARGIN = 2_100_000, 1.25

Warn = Callable[[str], object]


class BrokenImageError(FecamError):
    """A file cannot be read as an image."""


class DeepImage(NamedTuple):
    """What is known of an image with more than 8 bits for a level."""

    name: str
    is_gray: bool
    is_flat: bool  # nearly, where no `--levels` are given
    levels: tuple[float, ...]  # the least, the usual lowest and highest, and the greatest


def set_pillows_limits() -> None:
    """Give the whole process fecam's limits on images. Only the command line does so."""
    # Pillow warns above its limit and refuses, from the header, above twice its limit.
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP


def open_image(
    source: ImageSource,
    levels: str | None = None,
    warn: Warn | None = None,
    side: float | None = None,
) -> Image.Image:
    """Return the image as a viewer shows it: upright, in RGB, and white where transparent.

    Where only a shorter `side` of so many pixels is needed, a large JPEG may come out smaller.
    `levels` is the value of `--levels`, for "deep" images: those with more than 8 bits for a level.
    """
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    try:
        image, is_deep = _decode(source, side)
        remedy = "name their black and white with --levels, or use --levels stretch"
        if is_deep and not image.mode.startswith(("I", "F")):  # Pillow has dropped the low bytes
            remedy = "save them with 8 bits for each colour, or as 16-bit gray"
            if levels not in (None, WHOLE_RANGE):
                raise ValueError(f"--levels does not apply to 16-bit colours, so {remedy}")
        image = _to_rgb(image, levels)
    except (MissingExtraError, MemoryError):
        raise
    except Exception as error:  # damaged files make decoders raise errors of every kind
        raise BrokenImageError(
            f"cannot read the image {source}: {_why_unreadable(error)}"
        ) from error
    if warn and is_deep and not levels and _is_nearly_flat(image):
        warn(
            f"{source} uses so few of its levels that it is nearly flat. For such images, {remedy}"
        )
    return image


def prepare(source: ImageSource, preprocessing: Preprocessing, warn: Warn | None = None) -> Pixels:
    """Return the network's input, (size, size, 3), as torchvision's Resize and CenterCrop do."""
    size = preprocessing.size
    side = preprocessing.resize
    fill = (0, 0, 0)
    image = open_image(source, preprocessing.levels, warn, side if preprocessing.draft else None)
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    if image.width == image.height <= preprocessing.whole_up_to:
        return np.array(image.resize((size, size), resample))
    if preprocessing.squash:
        width = height = side
    elif preprocessing.pad:
        width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
        fill = tuple(round(255 * value) for value in preprocessing.mean)  # type: ignore[assignment]
    else:
        image = _trim_strip(image)
        width, height = (int(side * length / min(image.size)) for length in image.size)
    canvas = Image.new("RGB", (size, size), fill)
    corner = (-_crop_start(width, size), -_crop_start(height, size))
    canvas.paste(image.resize((width, height), resample), corner)  # which crops it or pads it
    return np.array(canvas)


def is_only_enlarged(side: int, how: Preprocessing) -> bool:
    """Return whether all that `prepare` does to a square of that side is to enlarge it."""
    return side < how.size and (side <= how.whole_up_to or how.resize == how.size)


def random_crop(
    source: ImageSource, size: int, rng: np.random.Generator, how: Preprocessing, mild: bool
) -> Pixels:
    """Return a random part of the image as (size, size, 3), mirrored half of the time.

    A `mild` crop keeps most of the image, and is not mirrored: a left arrow is no right arrow.
    """
    least = MILD_AREA if mild else LEAST_AREA
    image = open_image(source, how.levels, side=size / least**0.5 if how.draft else None)
    image = image.crop(_random_box(*image.size, least, rng))
    resample = Image.Resampling[how.interpolation.upper() if mild else "BILINEAR"]
    image = image.resize((size, size), resample)
    if not mild and rng.random() < 0.5:
        image = ImageOps.mirror(image)
    return np.array(image)


def as_shown(image: Image.Image, levels: str | None) -> Pixels:
    """Return the pixels of an open image, as `open_image` would make them of its file."""
    return np.asarray(_to_rgb(ImageOps.exif_transpose(image), levels))


def pixel_count(source: ImageFile) -> int:
    """Return an image's width times its height, from its header; 0 if that cannot be read."""
    try:
        with source.open("rb") as file, Image.open(file, formats=_formats()) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return MAX_PIXELS
    except Exception:  # `open_image` says what is wrong
        return 0


def measure_deep(source: ImageSource | Image.Image) -> DeepImage | None:
    """Measure an image with more than 8 bits for a level. Of any other, only the header is read."""
    if isinstance(source, np.ndarray):
        return None
    try:
        if isinstance(source, Image.Image):
            return _measured(source, "the first") if _is_deep(source) else None
        with source.open("rb") as file, Image.open(file, formats=_formats()) as image:
            if not _is_deep(image):
                return None
        return _measured(_decode(source, None)[0], str(source))
    except Exception:  # `open_image` says what is wrong
        return None


def _measured(image: Image.Image, name: str) -> DeepImage:
    """Return the levels of a deep image, and whether it would be nearly flat."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    levels = tuple(np.percentile(values, (0, *USUAL_LEVELS, 100)).tolist())
    is_gray = image.mode.startswith(("I", "F"))
    return DeepImage(name, is_gray, _is_nearly_flat(_to_rgb(image, None)), levels)


def fingerprint(pixels: Pixels) -> int:
    """Return an unsigned 64-bit hash of the pixels, by which the same image is known again."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


@cache
def _formats() -> tuple[str, ...]:
    """Return the image formats that this installation can read."""
    Image.init()
    with suppress(ImportError):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    return tuple(name for name in FORMATS if name in Image.OPEN)


def _is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits for a level. Loading hides that of colours."""
    tiles = getattr(image, "tile", [])
    has_deep_colours = ";16" in str(tiles[:1]) and image.format != "BMP"  # 5:6:5 there
    return image.mode.startswith(("I", "F")) or has_deep_colours


def _is_nearly_flat(image: Image.Image) -> bool:
    """Return whether an 8-bit image uses very few levels, apart from outliers."""
    return bool(np.ptp(np.percentile(np.asarray(image), USUAL_LEVELS)) < FEWEST_LEVELS)


def _is_misread(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Return whether the TIFF is of a kind that Pillow opens, and turns into another picture."""
    tags = image.tag_v2
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    is_signed = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 2
    is_uncompressed = tags.get(TiffImagePlugin.COMPRESSION, 1) == 1
    has_separate_planes = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    zero_is_white = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    return bool(
        (bands > 4 and image.mode not in ("RGB", "RGBA", "CMYK"))
        or (bands > 1 and bits > 8 and is_uncompressed and has_separate_planes)
        or (bits == 8 and is_signed)
        or (bits > 8 and zero_is_white)
        or (image.mode == "I" and not is_signed and np.asarray(image).min() < 0)  # levels above 2³¹
    )


def _decode(path: ImageFile, side: float | None) -> tuple[Image.Image, bool]:
    """Return the upright image, and whether its file has more than 8 bits for a level."""
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=_formats())
        except UnidentifiedImageError:
            file.seek(0)
            start = file.read(12)
            if "HEIF" not in _formats() and start[4:] in HEIC_BRANDS:
                raise MissingExtraError("Reading HEIC images", "heic") from None
            if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
                raise ValueError(UNREADABLE_TIFF) from None
            raise
        is_deep = _is_deep(image)
        if isinstance(image, TiffImagePlugin.TiffImageFile) and _is_misread(image):
            raise ValueError(UNREADABLE_TIFF)
        is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
        if side and is_jpeg and image.width * image.height > DRAFT_PIXELS:
            image.draft(None, (math.ceil(DRAFT_MARGIN * side),) * 2)  # by 2, 4 or 8
        image.load()
    with suppress(Exception):  # damaged EXIF data does not spoil the picture
        ImageOps.exif_transpose(image, in_place=True)
    return image, is_deep


def _why_unreadable(error: Exception) -> str:
    """Return a decoder's error in a user's words."""
    if isinstance(error, Image.DecompressionBombError):
        return f"it is above the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, damaged or not in a known image format"
    if isinstance(error, FileNotFoundError):
        return "it is missing, or is a link to a missing file"
    return getattr(error, "strerror", None) or first_line(error)


def _to_rgb(image: Image.Image, levels: str | None) -> Image.Image:
    """Return the image in 8-bit RGB, and white where it is transparent."""
    if image.mode.startswith(("I", "F")):
        deep, image = image, _to_eight_bits(image, levels)
        transparent_level = deep.info.get("transparency")
        if transparent_level is not None:
            image.paste(255, mask=Image.fromarray(np.asarray(deep) == transparent_level))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, levels: str | None) -> Image.Image:
    """Rescale 16-bit or float gray levels to 8 bits, where Pillow would clip them."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    black, white = float(values.min()), float(values.max())
    if levels is None:
        # Floats and 32-bit integers do not say what white is: take the first usual value that fits.
        # Filters overshoot a little, so that floats just above 1 still count as on a scale to 1.
        whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
        black = min(black, 0)
        white = next((black + each for each in whites if white - black < 1.5 * each), white)
    elif levels != "stretch":
        black, white = map(float, levels.split(":"))
    scaled = (values - black) * (255 / (white - black or 1))
    return Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))


def _trim_strip(image: Image.Image) -> Image.Image:
    """Cut the ends off a strip, which would take gigabytes to resize and are cropped anyway."""
    longest = LONGEST_RATIO * min(image.size)
    if max(image.size) <= longest:
        return image
    left, top = (max(length - longest, 0) // 2 for length in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


def _crop_start(length: int, size: int) -> int:
    """Return where a centred crop of `size` starts in `length`; below 0 if it overhangs."""
    return round((length - size) / 2) if length >= size else -((size - length) // 2)


def _random_box(
    width: int, height: int, least: float, rng: np.random.Generator
) -> tuple[int, int, int, int]:
    """Return a box with at least the share `least` of the area, and sides from 3:4 to 4:3.

    If ten draws do not fit into the image, it is the largest such box in the centre.
    """
    for _ in range(10):
        area = width * height * rng.uniform(least, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        across = round(math.sqrt(area * ratio))
        down = round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int(rng.integers(width - across + 1))
            top = int(rng.integers(height - down + 1))
            break
    else:
        across = min(width, round(height * 4 / 3))
        down = min(height, round(width * 4 / 3))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
