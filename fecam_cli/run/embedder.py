"""From photos to features, without passing any photo through the network a second time."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fecam_cli import progress
from fecam_cli.data.samples import ImageSource, Samples
from fecam_cli.features.embedding import Embedded, Encodes, Filter, embed, kept_samples
from fecam_cli.run.context import Context
from fecam_cli.settings import Settings
from fecam_cli.store.feature_cache import FeatureCache, file_stamp
from fecam_cli.store.features import Features
from fecam_cli.store.photo_index import PhotoIndex


@dataclass(frozen=True, kw_only=True)
class Embedder:
    """A network, with the features that it has given before: the run's index, and its cache."""

    encoder: Encodes
    settings: Settings
    index: PhotoIndex
    cache_folder: Path | None
    fills_cache: bool  # photos that are being taught need no place there, as the index takes them

    @classmethod
    def of(cls, context: Context, encoder: Encodes, fills_cache: bool = False) -> Self:
        """Return the embedder of a run. One that has turned its index off has no cache either."""
        header = context.files.stats
        is_own = header and encoder.network.is_same_as(header.source.network)
        keeps_index = context.asked.index
        if keeps_index is None:
            keeps_index = header is None or header.keeps_index
        return cls(
            encoder=encoder,
            settings=context.asked,
            index=context.files.index if is_own else PhotoIndex(),
            cache_folder=context.directory.feature_cache if keeps_index else None,
            fills_cache=fills_cache,
        )

    def samples(self, samples: Samples, wanted: Filter | None = None) -> tuple[Samples, Features]:
        """Return the readable and `wanted` samples with their fingerprints, and their features."""
        return kept_samples(samples, [self.images(samples.images_of(), wanted)])

    def images(self, images: Sequence[ImageSource], wanted: Filter | None = None) -> Embedded:
        """Return a row for each image. A file that the cache knows is not even decoded."""
        count = len(images)
        fingerprints, faults, kept = np.zeros(count, np.uint64), [""] * count, np.zeros(count, bool)
        stamps = [file_stamp(each) if isinstance(each, Path) else None for each in images]
        found: dict[int, Features | None] = {}  # None while the photo is on its way to the network
        cache = FeatureCache(self.cache_folder, self.encoder.network)

        def is_known(fingerprint: int) -> bool:
            if fingerprint not in found:
                rows = self.index.rows(np.array([fingerprint], np.uint64))
                known = self.index.features[rows[0]] if len(rows) else None
                known = cache.features_of(fingerprint) if known is None else known
                if known is None:
                    return False
                found[fingerprint] = known
            return True

        def needs_the_network(row: int, fingerprint: int) -> bool:
            fingerprints[row], kept[row] = fingerprint, not wanted or wanted(row, fingerprint)
            if not kept[row] or is_known(fingerprint):
                return False
            found[fingerprint] = None
            return True

        with closing(cache):
            to_decode = []
            for row, stamp in enumerate(stamps):
                fingerprint = cache.fingerprint_of(stamp) if stamp else None
                if fingerprint is not None and is_known(fingerprint):
                    needs_the_network(row, fingerprint)
                else:
                    to_decode.append(row)
            batches = embed(
                [images[row] for row in to_decode],
                self.encoder,
                self.settings,
                lambda place, fingerprint: needs_the_network(to_decode[place], fingerprint),
            )
            rows = iter(to_decode)
            with progress.track("Reading", count, "images", count - len(to_decode)) as advance:
                for batch in batches:
                    hashes, stamped = batch.fingerprints[batch.kept].tolist(), {}
                    new = dict(zip(hashes, batch.features[batch.kept], strict=True))
                    found |= new
                    for fault, row in zip(batch.faults, rows, strict=False):
                        faults[row], stamp = fault, stamps[row]
                        if stamp and not fault:
                            stamped[stamp] = int(fingerprints[row])
                    if self.fills_cache:
                        cache.keep(new, stamped)
                    advance(len(batch.faults))

        features = np.zeros((count, self.encoder.feature_dim), np.float32)
        for row in np.flatnonzero(kept).tolist():
            features[row] = found[int(fingerprints[row])]
        return Embedded(features, fingerprints, faults, kept)
