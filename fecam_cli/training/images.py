"""The images of a training, as a network takes them: augmented, or as at test time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fecam_cli import progress
from fecam_cli.data.catalog import find_images
from fecam_cli.data.containers import spooled
from fecam_cli.data.images import random_crop
from fecam_cli.data.samples import ImageSource, Indices, Sample, Samples
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features import embedding
from fecam_cli.features.architectures import Normalize
from fecam_cli.features.encoder import MAX_BATCH, PIXELS_PER_BATCH
from fecam_cli.features.hardware import Hardware
from fecam_cli.records import Preprocessing, Task
from fecam_cli.settings import Settings
from fecam_cli.training import batches
from fecam_cli.training.batches import Batches, Rows

MAX_RESIDENT_BYTES = 8 << 30  # of images that are augmented on the device
MAX_DECODED_BYTES = 2 << 30  # of images that are decoded only once for all passes


def samples_of_task(samples: Samples, task: Task) -> Samples:
    """Return a task's samples, labelled by the order of its classes."""
    rows = [samples.rows(task, name) for name in task.classes]
    labels: Indices = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
    return replace(samples.take(np.concatenate(rows)), labels=labels, class_names=task.classes)


def readable(samples: Samples, settings: Settings) -> Samples:
    """Return the samples, fit for reading in any order, less any that --skip-broken skips."""
    images = spooled(samples.images_of())
    samples = replace(samples, images=np.fromiter(images, object, len(images)))
    if not settings.skip_broken:
        return samples
    thumbnail = Preprocessing(size=4, resize=4)
    faults = [f for b in embedding.decode(images, thumbnail, 256, settings) for f in b.faults]
    embedding.list_skipped(faults)
    if all(faults):
        raise FecamError("none of the images to train on can be read", "check the files")
    return samples.take(np.array([not fault for fault in faults]))


def _augmented_bytes(
    images: list[ImageSource], preprocessing: Preprocessing, settings: Settings, hardware: Hardware
) -> Batches:
    size = settings.train_size or preprocessing.size
    if settings.augment in ("mild", "imagenet"):
        mild = settings.augment == "mild"
        return batches.streamed(
            lambda row, rng: random_crop(images[row], size, rng, preprocessing, mild),
            embedding.workers(settings),
            hardware,
        )
    side = max(size, preprocessing.resize if settings.resize else preprocessing.size)
    if len(images) * side * side * 3 > MAX_RESIDENT_BYTES:
        raise UsageError(
            f"--augment {settings.augment} keeps all images on the device, and {len(images):,} of "
            f"{side} pixels are too many",
            "use --augment imagenet, or lower --img-size",
        )
    decoded = embedding.decode(
        images, replace(preprocessing, size=side, resize=side), 256, settings
    )
    pixels = np.concatenate([batch.pixels for batch in decoded])
    return batches.resident(pixels, str(settings.augment), size, hardware)


def augmented_batches(
    images: list[ImageSource], preprocessing: Preprocessing, settings: Settings, hardware: Hardware
) -> Batches:
    """Return the source of normalized batches that suits `--augment`."""
    source = _augmented_bytes(images, preprocessing, settings, hardware)
    normalize = Normalize(preprocessing).to(hardware.device)
    return lambda steps, start, key: map(normalize, source(steps, start, key))


class Images:
    """The samples of one split, which a learner passes through its network again and again.

    All are read once at the start, so that a broken one shows before any training.
    """

    def __init__(
        self, samples: Samples, preprocessing: Preprocessing, settings: Settings, hardware: Hardware
    ) -> None:
        self.preprocessing, self.settings, self.hardware = preprocessing, settings, hardware
        self.bytes_per_image = 3 * preprocessing.size**2
        fitting = PIXELS_PER_BATCH[hardware.device.type] // preprocessing.size**2
        self._batch_size = min(max(1, fitting // 4), MAX_BATCH)
        self._normalize = Normalize(preprocessing).to(hardware.device)

        samples = readable(samples, settings)
        is_small = len(samples) * self.bytes_per_image <= MAX_DECODED_BYTES
        fingerprints, pixels = [], []
        with progress.track("Reading", len(samples), "images") as advance:
            for batch in embedding.decode(samples.images_of(), preprocessing, 256, settings):
                fingerprints.append(batch.fingerprints)
                if is_small:
                    pixels.append(batch.pixels)
                advance(len(batch.pixels))
        self.samples = replace(samples, fingerprints=np.concatenate(fingerprints))
        self._pixels = np.concatenate(pixels) if is_small else None

    @torch.no_grad()
    def apply(
        self, function: Callable[[Tensor], Tensor], module: nn.Module, rows: Rows | None = None
    ) -> Tensor:
        """Return `function` of some images, or of all, with `module` in evaluation mode."""
        rows = np.arange(len(self.samples)) if rows is None else rows
        modes = {part: part.training for part in module.modules()}
        module.eval()
        with self.hardware.exact(), self.hardware.autocast():
            outputs = [function(images).float() for images in self._plain(rows)]
        for part, mode in modes.items():
            part.training = mode
        return torch.cat(outputs)

    def _plain(self, rows: Rows) -> Iterator[Tensor]:
        """Yield the images of these rows in batches, without augmentation."""
        size, decoded = self._batch_size, self._pixels
        if decoded is None:
            images = self.samples.images_of(rows)
            stream = embedding.decode(images, self.preprocessing, size, self.settings)
            groups = (batch.pixels for batch in stream)
        else:
            groups = (decoded[rows[start : start + size]] for start in range(0, len(rows), size))
        for pixels in groups:
            yield self._normalize(self.hardware.receive(torch.from_numpy(pixels)))

    @cached_property
    def _augmented(self) -> Batches:
        images = self.samples.images_of()
        return augmented_batches(images, self.preprocessing, self.settings, self.hardware)

    def augmented(self, rows: Rows) -> Batches:
        """Return the source of augmented batches, whose steps are positions in `rows`."""

        def source(steps: Sequence[Rows], start: int, key: list[int]) -> Iterator[Tensor]:
            return self._augmented([rows[step] for step in steps], start, key)

        return source


def unlabelled_images(folder: str | None, count: int, like: Images) -> Images:
    """Return up to `count` images from a folder, or else square crops of two built-in photos."""
    rng = np.random.default_rng(0)
    if folder:
        found = find_images([Path(folder).expanduser()], Settings())
        samples = [found[row] for row in np.sort(rng.permutation(len(found))[:count])]
    else:
        from sklearn.datasets import load_sample_images

        photos, samples = load_sample_images().images, []
        for index in range(count):
            photo = photos[index % len(photos)]
            side = rng.integers(32, len(photo) // 4)
            top, left = (rng.integers(length - side) for length in photo.shape[:2])
            samples.append(Sample(str(index), photo[top:, left:][:side, :side].copy(), ""))
    return Images(Samples.of(samples), like.preprocessing, like.settings, like.hardware)
