"""From photos to features, without passing any photo through the network a second time."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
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
        stamps = [file_stamp(each) if isinstance(each, Path) else None for each in images]
        with closing(FeatureCache(self.cache_folder, self.encoder.network)) as cache:
            table, to_decode = _Table(len(images), self.index, cache, wanted), []
            for row, stamp in enumerate(stamps):
                fingerprint = cache.fingerprint_of(stamp) if stamp else None
                if fingerprint is not None and table.knows(fingerprint):
                    table.enter(row, fingerprint)
                else:
                    to_decode.append(row)

            def is_needed(place: int, fingerprint: int) -> bool:
                return table.enter(to_decode[place], fingerprint) and table.claims(fingerprint)

            batches = embed([images[r] for r in to_decode], self.encoder, self.settings, is_needed)
            waiting, done = iter(to_decode), len(images) - len(to_decode)
            with progress.track("Reading", len(images), "images", done) as advance:
                for batch in batches:
                    rows = list(islice(waiting, len(batch.faults)))
                    new = table.take(rows, batch)
                    if self.fills_cache:
                        read = (row for row in rows if not table.faults[row])
                        files = {stamps[row]: int(table.fingerprints[row]) for row in read}
                        cache.keep(new, {stamp: each for stamp, each in files.items() if stamp})
                    advance(len(rows))
        return table.finished(self.encoder.feature_dim)


class _Table:
    """The rows of one call as they are filled in, and the features of their distinct photos."""

    def __init__(
        self, size: int, index: PhotoIndex, cache: FeatureCache, wanted: Filter | None
    ) -> None:
        self.fingerprints, self.faults = np.zeros(size, np.uint64), [""] * size
        self._index, self._cache, self._wanted = index, cache, wanted
        self._kept = np.zeros(size, bool)
        self._features: dict[int, Features] = {}
        self._claimed: set[int] = set()

    def enter(self, row: int, fingerprint: int) -> bool:
        """Note which photo a row has, and return whether it is wanted."""
        self.fingerprints[row] = fingerprint
        self._kept[row] = not self._wanted or self._wanted(row, fingerprint)
        return bool(self._kept[row])

    def knows(self, fingerprint: int) -> bool:
        """Return whether a photo's features can be had without the network."""
        if fingerprint not in self._features:
            rows = self._index.rows(np.array([fingerprint], np.uint64))
            known = self._index.features[rows[0]] if len(rows) else None
            known = self._cache.features_of(fingerprint) if known is None else known
            if known is not None:
                self._features[fingerprint] = known
        return fingerprint in self._features

    def claims(self, fingerprint: int) -> bool:
        """Return whether a photo must go through the network. For a copy of it, that is False."""
        is_first = fingerprint not in self._claimed
        self._claimed.add(fingerprint)
        return is_first and not self.knows(fingerprint)

    def take(self, rows: list[int], batch: Embedded) -> dict[int, Features]:
        """Take in what became of these rows, and return the features that are new."""
        for row, fault in zip(rows, batch.faults, strict=True):
            self.faults[row] = fault
        fingerprints = batch.fingerprints[batch.kept].tolist()
        new = dict(zip(fingerprints, batch.features[batch.kept], strict=True))
        self._features |= new
        return new

    def finished(self, feature_dim: int) -> Embedded:
        features = np.zeros((len(self._kept), feature_dim), np.float32)
        for row in np.flatnonzero(self._kept):
            features[row] = self._features[int(self.fingerprints[row])]
        return Embedded(features, self.fingerprints, self.faults, self._kept)
