"""Images decoded by threads that run ahead of the network, and what becomes of broken ones."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fecam_cli import interrupts, machine
from fecam_cli.data.dataset import Pixels
from fecam_cli.data.images import BrokenImageError, fingerprint, prepare
from fecam_cli.errors import FecamError, counted
from fecam_cli.records import Preprocessing
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoded:
    """One batch. A broken image keeps its place, as a black one."""

    pixels: Pixels
    fingerprints: NDArray[np.uint64]
    faults: list[str]  # why each image is broken; empty for the others

    @property
    def whole(self) -> NDArray[np.bool_]:
        return np.array([not fault for fault in self.faults], dtype=bool)


def workers(settings: Settings) -> int:
    return machine.cpus() if settings.workers is None else settings.workers


def refusal(error: BrokenImageError) -> FecamError:
    return FecamError(f"{error}. Mend or remove it, or pass over such files with --skip-broken")


def decode(
    images: Iterable[Path | Pixels], how: Preprocessing, batch_size: int, settings: Settings
) -> Iterator[Decoded]:
    def load(image: Path | Pixels) -> tuple[Pixels, int, str]:
        try:
            pixels = prepare(image, how)
        except BrokenImageError as error:
            if not settings.skip_broken:
                raise refusal(error) from error
            return np.zeros((how.size, how.size, 3), dtype=np.uint8), 0, str(error)
        return pixels, fingerprint(pixels), ""

    loaded = machine.in_threads(load, images, workers(settings), ahead=2 * batch_size)
    while batch := list(islice(loaded, batch_size)):
        interrupts.check()
        pixels, fingerprints, faults = zip(*batch, strict=True)
        yield Decoded(np.stack(pixels), np.array(fingerprints, dtype=np.uint64), list(faults))


def list_skipped(faults: Sequence[str]) -> None:
    if faults := [fault for fault in faults if fault]:
        log.warning("skipped %s:\n  %s", counted(len(faults), "broken image"), "\n  ".join(faults))
