"""Computing a feature store in parts, alone or as one of several shards."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli import interrupts, progress
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted
from fecam_cli.features.embedding import embed
from fecam_cli.features.encoder import Encoder
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features, FeaturesHeader, Skipped, Splits
from fecam_cli.store.parts import Job, Parts

log = logging.getLogger(__name__)

SECONDS_PER_PART = 20
ROWS_PER_PART = 32_768


@dataclass(frozen=True)
class Extraction:
    job: Job
    parts: Parts
    splits: Mapping[str, Samples]
    encoder: Encoder
    settings: Settings

    def compute(self, shard: range) -> None:
        """Add the parts that these rows still lack."""
        gaps = self.parts.missing(self.job, shard)
        left = sum(map(len, gaps))
        if done := len(shard) - left:
            log.info("Resuming: %s already done", counted(done, "image"))
        source, hardware = self.job.header.source.describe(), self.encoder.hardware
        log.info("Extracting %s of %s, on %s", counted(left, "image"), source, hardware)
        with progress.track("Extracting", len(shard), "images", done) as advance:
            for gap in gaps:
                self._fill(gap, advance)

    def _fill(self, gap: range, advance: Callable[[int], None]) -> None:
        images = [image for split in self.splits.values() for image in split.images_of()]
        done: list[Any] = []
        start, saved = gap.start, time.monotonic()

        def save() -> None:
            nonlocal start, saved
            with interrupts.deferred():
                features, fingerprints, faults, _ = map(np.concatenate, zip(*done, strict=True))
                done.clear()
                self.parts.add(self.job, start, features, fingerprints, faults.tolist())
                start, saved = start + len(features), time.monotonic()

        try:
            for batch in embed(images[gap.start : gap.stop], self.encoder, self.settings, None):
                done.append(batch)
                advance(len(batch[0]))
                rows = len(done) * len(batch[0])
                if time.monotonic() - saved > SECONDS_PER_PART or rows >= ROWS_PER_PART:
                    save()
        finally:  # also on a signal, or at a broken image
            if done:
                save()

    def assemble(self) -> tuple[FeaturesHeader, Splits]:
        """The store that the finished parts make, less any broken images."""
        header = self.job.header
        faults, fingerprints, least = (
            self.parts.column(self.job, name) for name in ("faults", "fingerprints", "least")
        )
        whole = faults == b""

        def blocks(rows: range) -> Iterator[Features]:
            reached = rows.start
            for block in self.parts.read(self.job, "features", rows):
                yield block[whole[reached : reached + len(block)]]
                reached += len(block)

        splits, skipped, start = {}, [], 0
        for name, samples in self.splits.items():
            rows = range(start, start := start + len(samples))
            kept = whole[rows.start : rows.stop]
            if not kept.any():
                raise FecamError(f"none of the {name} images can be read: check the files")
            broken = samples.take(~kept)
            skipped += [
                Skipped(id=sample, label=header.class_names[label], reason=fault.decode())
                for sample, label, fault in zip(
                    broken.ids_of(), broken.labels, faults[rows][~kept], strict=True
                )
            ]
            splits[name] = (
                replace(samples, fingerprints=fingerprints[rows]).take(kept),
                blocks(rows),
            )
        source = replace(header.source, non_negative=bool(least[whole].min() >= 0))
        return replace(header, source=source, skipped=skipped), splits
