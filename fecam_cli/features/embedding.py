"""The one loop from images to features. Threads decode images ahead of the network."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fecam_cli import interrupts, machine, progress
from fecam_cli.data.containers import fetched
from fecam_cli.data.images import BrokenImageError, fingerprint, prepare
from fecam_cli.data.samples import ImageSource, Pixels, Samples
from fecam_cli.errors import FecamError, counted
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features

log = logging.getLogger(__name__)

Filter = Callable[[int, int], bool]  # whether to embed an image, by its row and its fingerprint


class NothingToReadError(FecamError):
    """All the images were skipped as broken."""


class Encodes(Protocol):
    """A frozen network, from bytes (N, size, size, 3) to features: in torch or in ONNX Runtime."""

    network: Network
    feature_dim: int
    batch_size: int

    def __call__(self, pixels: Pixels) -> Features: ...


@dataclass(frozen=True)
class Batch:
    """Some images. A broken one keeps its place, as a black one."""

    pixels: Pixels
    fingerprints: NDArray[np.uint64]
    faults: list[str]  # why each image is broken; empty for the others


def workers(settings: Settings) -> int:
    return machine.cpus() if settings.workers is None else settings.workers


def refusal(error: BrokenImageError) -> FecamError:
    return FecamError(f"{error}. Mend or remove it, or pass over such files with --skip-broken")


def list_skipped(faults: Sequence[str]) -> None:
    if faults := [fault for fault in faults if fault]:
        log.warning("skipped %s:\n  %s", counted(len(faults), "broken image"), "\n  ".join(faults))


def decode(
    images: Iterable[ImageSource], how: Preprocessing, batch_size: int, settings: Settings
) -> Iterator[Batch]:
    warned: list[str] = []

    def warn_once(text: str) -> None:
        if not warned:
            warned.append(text)
            log.warning("%s", text)

    def load(image: ImageSource) -> tuple[Pixels, int, str]:
        try:
            pixels = prepare(image, how, warn_once)
        except BrokenImageError as error:
            if not settings.skip_broken:
                raise refusal(error) from error
            return np.zeros((how.size, how.size, 3), dtype=np.uint8), 0, str(error)
        return pixels, fingerprint(pixels), ""

    loaded = machine.in_threads(load, fetched(images), workers(settings), ahead=2 * batch_size)
    while batch := list(islice(loaded, batch_size)):
        interrupts.check()
        pixels, fingerprints, faults = zip(*batch, strict=True)
        yield Batch(np.stack(pixels), np.array(fingerprints, dtype=np.uint64), list(faults))


def embed(
    images: Iterable[ImageSource], encoder: Encodes, settings: Settings, wanted: Filter | None
) -> Iterator[tuple[Features, NDArray[np.uint64], list[str], NDArray[np.bool_]]]:
    """Each batch's features, fingerprints and faults, and which of its images were embedded.

    Those are the readable ones that are `wanted`. The others have features of zero.
    """
    start = 0
    for batch in decode(images, encoder.network.preprocessing, encoder.batch_size, settings):
        rows = enumerate(zip(batch.faults, batch.fingerprints.tolist(), strict=True), start)
        kept = np.array([not fault and (not wanted or wanted(row, h)) for row, (fault, h) in rows])
        features = np.zeros((len(kept), encoder.feature_dim), dtype=np.float32)
        if kept.any():
            features[kept] = encoder(batch.pixels if kept.all() else batch.pixels[kept])
        start += len(kept)
        yield features, batch.fingerprints, batch.faults, kept


def embed_samples(
    samples: Samples, encoder: Encodes, settings: Settings, wanted: Filter | None = None
) -> tuple[Samples, Features]:
    """The samples that are readable and `wanted`, with their fingerprints, and their features."""
    batches, faults = [], []
    with progress.track("Reading", len(samples), "images") as advance:
        for features, hashes, own, kept in embed(samples.images_of(), encoder, settings, wanted):
            batches.append((features[kept], hashes, kept))
            faults += own
            advance(len(kept))
    list_skipped(faults)
    if all(faults):
        raise NothingToReadError("none of the images can be read: check the files")
    features, hashes, kept = map(np.concatenate, zip(*batches, strict=True))
    return replace(samples, fingerprints=hashes).take(kept), features
