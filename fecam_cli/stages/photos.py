"""Features of a user's own photos, for `add`, `predict` and `evaluate FOLDER`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fecam_cli import progress
from fecam_cli.data.folders import labelled_images
from fecam_cli.data.protocol import Indices, Listing
from fecam_cli.errors import FecamError
from fecam_cli.records import Network, Preprocessing
from fecam_cli.settings import Settings
from fecam_cli.stages import decoding, networks
from fecam_cli.stages.request import Request
from fecam_cli.store.features import Features
from fecam_cli.store.stats import Fingerprints

if TYPE_CHECKING:
    from fecam_cli.backbones.inference import Extractor


@dataclass(frozen=True)
class Embedded:
    rows: Indices  # which of the files these are
    features: Features
    fingerprints: Fingerprints


def embed_files(
    files: Sequence[Path],
    extractor: "Extractor",
    preprocessing: Preprocessing,
    settings: Settings,
    wanted: Callable[[int, int], bool] = lambda _row, _fingerprint: True,
) -> Embedded:
    """Only the readable files that are `wanted` go through the network."""
    rows, prints, faults = list[int](), list[int](), list[str]()
    features = [np.empty((0, extractor.width), dtype=np.float32)]
    with progress.track("Reading", len(files), "images") as advance:
        for batch in decoding.decode(files, preprocessing, extractor.batch_size, settings):
            first, hashes = len(faults), batch.fingerprints.tolist()
            kept = [k for k in np.flatnonzero(batch.whole).tolist() if wanted(first + k, hashes[k])]
            if kept:
                features.append(extractor(batch.pixels[kept]))
            rows += [first + k for k in kept]
            prints += [hashes[k] for k in kept]
            faults += batch.faults
            advance(len(hashes))
    decoding.list_skipped(faults)
    if all(faults):
        raise FecamError("none of the images can be read: check the files")
    return Embedded(
        np.array(rows, dtype=np.int64),
        np.concatenate(features),
        np.array(prints, dtype=np.uint64),
    )


def embed_for(request: Request, network: Network | None, files: Sequence[Path]) -> Embedded:
    """With the network that a classifier was fitted on."""
    extractor = networks.restart(network, request)
    return embed_files(files, extractor, networks.require(network).preprocessing, request.settings)


def labelled_features(
    request: Request, network: Network | None, folder: Path
) -> tuple[Listing, Embedded]:
    classes = labelled_images(folder)
    files = [file for each in classes.values() for file in each]
    labels = np.repeat(np.arange(len(classes)), [len(each) for each in classes.values()])
    embedded = embed_for(request, network, files)
    listing = Listing(
        class_names=list(classes),
        domain_names=[],
        ids=[f"{fingerprint:x}" for fingerprint in embedded.fingerprints.tolist()],
        labels=labels[embedded.rows],
        domains=None,
    )
    return listing, embedded
