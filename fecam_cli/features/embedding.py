"""The one loop from images to features.

Threads decode images ahead of the network, and a GPU is given a batch before the last is back.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fecam_cli import interrupts, machine, progress
from fecam_cli.classifier.backend import in_groups
from fecam_cli.data.containers import fetched
from fecam_cli.data.images import BrokenImageError, fingerprint, prepare
from fecam_cli.data.samples import ImageSource, Pixels, Samples
from fecam_cli.errors import FecamError, counted
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features

log = logging.getLogger(__name__)

IMAGES_PER_JOB = 16  # at most: handing a thread one small image takes longer than decoding it

# Waits for a batch's features. They come with the network's input, if the device has enlarged it.
Pending = Callable[[], tuple[Features, Pixels | None]]
Filter = Callable[[int, int], bool]  # whether to embed an image, by its row and its fingerprint


class Encodes(ABC):
    """A frozen network, from bytes (N, size, size, 3) to features: in torch or in ONNX Runtime."""

    network: Network
    feature_dim: int
    batch_size: int

    @abstractmethod
    def begin(self, pixels: Pixels) -> Pending:
        """Set the network to work on a batch."""

    def enlarges(self, side: int) -> bool:
        """Return whether `begin` also takes squares of that side, with the same features."""
        return False

    def __call__(self, pixels: Pixels) -> Features:
        return self.begin(pixels)()[0]


@dataclass(frozen=True)
class Batch:
    """Some images. A broken one keeps its place, as a black one."""

    pixels: Pixels
    fingerprints: NDArray[np.uint64]
    faults: list[str]  # why each image is broken; empty for the others


class Embedded(NamedTuple):
    """What became of a batch. Images that were not `kept` have features of zero."""

    features: Features
    fingerprints: NDArray[np.uint64]
    faults: list[str]
    kept: NDArray[np.bool_]


def workers(settings: Settings) -> int:
    """Return the number of threads that decode images."""
    return machine.cpus() if settings.workers is None else settings.workers


def refusal(error: BrokenImageError) -> FecamError:
    """Return the error with which a broken image stops a command."""
    return FecamError(str(error), "mend or remove it, or pass over such files with --skip-broken")


def list_skipped(faults: Sequence[str]) -> None:
    """Warn of the broken images. `faults` has a reason for each, and is empty for the others."""
    faults = [fault for fault in faults if fault]
    if faults:
        log.warning("skipped %s:\n  %s", counted(len(faults), "broken image"), "\n  ".join(faults))


def decode(
    images: Iterable[ImageSource], how: Preprocessing, batch_size: int, settings: Settings
) -> Iterator[Batch]:
    """Yield the images as batches of the network's input, which threads prepare ahead."""
    warned: list[str] = []

    def warn_once(text: str) -> None:
        if not warned:
            warned.append(text)
            log.warning("%s", text)

    def jobs() -> Iterator[tuple[Batch, int, list[ImageSource]]]:
        for group in in_groups(fetched(images), batch_size):
            pixels = np.empty((len(group), how.size, how.size, 3), np.uint8)
            batch = Batch(pixels, np.zeros(len(group), np.uint64), [""] * len(group))
            size = _job_size(len(group), settings)
            for start in range(0, len(group), size):
                yield batch, start, group[start : start + size]

    def load(job: tuple[Batch, int, list[ImageSource]]) -> Batch | None:
        """Fill some rows of a batch. Return the batch, if they are its last."""
        batch, start, group = job
        for row, image in enumerate(group, start):
            try:
                batch.pixels[row] = prepare(image, how, warn_once)
                batch.fingerprints[row] = fingerprint(batch.pixels[row])
            except BrokenImageError as error:
                if not settings.skip_broken:
                    raise refusal(error) from error
                batch.pixels[row], batch.faults[row] = 0, str(error)
        return batch if start + len(group) == len(batch.faults) else None

    ahead = 2 * batch_size // _job_size(batch_size, settings)
    for batch in machine.in_threads(load, jobs(), workers(settings), ahead):
        interrupts.check()
        if batch:
            yield batch


def _job_size(images: int, settings: Settings) -> int:
    """Return how many of a batch's images one thread decodes at a time."""
    return min(math.ceil(images / max(1, workers(settings))), IMAGES_PER_JOB)


def _common_side(images: Sequence[ImageSource]) -> int | None:
    """Return the images' side, if they are all square arrays of one size, as CIFAR's are."""
    shapes = {getattr(image, "shape", None) for image in images}
    shape = shapes.pop() if len(shapes) == 1 else None
    return shape[0] if shape and shape == (shape[0], shape[0], 3) else None


def _fingerprints(pixels: Pixels, settings: Settings) -> NDArray[np.uint64]:
    """Return the fingerprint of each image in a batch, computed by threads."""
    groups = in_groups(pixels, _job_size(len(pixels), settings))
    hashes = machine.in_threads(lambda g: list(map(fingerprint, g)), groups, workers(settings))
    return np.array([each for group in hashes for each in group], np.uint64)


def embed(
    images: Sequence[ImageSource], encoder: Encodes, settings: Settings, wanted: Filter | None
) -> Iterator[Embedded]:
    """Yield the features of these images in batches. The readable and `wanted` ones are kept."""
    how = encoder.network.preprocessing
    side = None if wanted else _common_side(images)  # a filter needs fingerprints beforehand
    if side and encoder.enlarges(side):
        how = replace(how, size=side, resize=side)

    def begin(batch: Batch, start: int) -> Callable[[], Embedded]:
        rows = enumerate(zip(batch.faults, batch.fingerprints.tolist(), strict=True), start)
        kept = np.array([not fault and (not wanted or wanted(row, h)) for row, (fault, h) in rows])
        features = np.zeros((len(kept), encoder.feature_dim), dtype=np.float32)
        pending = None
        if kept.any():
            pending = encoder.begin(batch.pixels if kept.all() else batch.pixels[kept])

        def finish() -> Embedded:
            if pending:
                features[kept], enlarged = pending()
                if enlarged is not None:
                    batch.fingerprints[kept] = _fingerprints(enlarged, settings)
            return Embedded(features, batch.fingerprints, batch.faults, kept)

        return finish

    size = encoder.batch_size
    batches = enumerate(decode(images, how, size, settings))
    return machine.pipelined(begin(batch, index * size) for index, batch in batches)


def kept_samples(samples: Samples, batches: Sequence[Embedded]) -> tuple[Samples, Features]:
    """Return the samples that the batches have kept, with their fingerprints and their features."""
    faults = [fault for batch in batches for fault in batch.faults]
    list_skipped(faults)
    if all(faults):
        raise FecamError("none of the images can be read", "check the files")
    hashes = np.concatenate([batch.fingerprints for batch in batches])
    kept = np.concatenate([batch.kept for batch in batches])
    features = np.concatenate([batch.features[batch.kept] for batch in batches])
    return replace(samples, fingerprints=hashes).take(kept), features


def embed_samples(
    samples: Samples, encoder: Encodes, settings: Settings
) -> tuple[Samples, Features]:
    """Return the readable samples, with their fingerprints, and their features."""
    batches = []
    with progress.track("Reading", len(samples), "images") as advance:
        for batch in embed(samples.images_of(), encoder, settings, None):
            batches.append(batch)
            advance(len(batch.kept))
    return kept_samples(samples, batches)
