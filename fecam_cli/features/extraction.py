"""Computing a feature store in parts, alone or as one of several shards."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from fecam_cli import interrupts, progress
from fecam_cli.data.containers import reading_order
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.errors import FecamError, counted
from fecam_cli.features.embedding import Embedded, Encodes, embed, list_skipped
from fecam_cli.settings import Settings
from fecam_cli.store.features import BLOCK_ROWS, Features, FeaturesHeader, Skipped, Splits
from fecam_cli.store.parts import ExtractionJob, Parts

log = logging.getLogger(__name__)

SECONDS_PER_PART = 20
ROWS_PER_PART = 32_768


@dataclass(frozen=True)
class Extraction:
    job: ExtractionJob
    parts: Parts
    splits: Mapping[str, Samples]
    encoder: Encodes
    settings: Settings

    def compute(self, shard: range) -> None:
        """Add the parts that these rows still lack."""
        gaps = self.parts.missing(self.job, shard)
        left = sum(map(len, gaps))
        done = len(shard) - left
        if done:
            log.info("Resuming: %s already done", counted(done, "image"))
        source = self.job.header.source.describe()
        log.info("Extracting %s of %s, on %s", counted(left, "image"), source, self.encoder)
        with progress.track("Extracting", len(shard), "images", done) as advance:
            for gap in gaps:
                self._fill(gap, advance)

    @cached_property
    def _orders(self) -> dict[str, Indices]:
        """Each split's rows in the order of the job, which is that in which their images lie."""
        return {name: reading_order(split.images_of()) for name, split in self.splits.items()}

    def _batches(self, gap: range) -> Iterator[Embedded]:
        """Yield the features of these rows of the job, in batches."""
        images = [i for name, s in self.splits.items() for i in s.images_of(self._orders[name])]
        first_validation_row = self.job.rows - self.job.header.val_size
        edge = min(max(gap.start, first_validation_row), gap.stop)
        yield from embed(images[gap.start : edge], self.encoder, self.settings, None)
        lenient = replace(self.settings, skip_broken=True)  # no result rests on validation images
        yield from embed(images[edge : gap.stop], self.encoder, lenient, None)

    def _fill(self, gap: range, advance: Callable[[int], None]) -> None:
        """Compute these rows, while a thread writes the earlier ones."""
        done, writes = list[Embedded](), list[Future[None]]()
        start, saved = gap.start, time.monotonic()

        def write(start: int, batches: list[Embedded]) -> None:
            features, fingerprints, faults, _ = map(np.concatenate, zip(*batches, strict=True))
            self.parts.add(self.job, start, features, fingerprints, faults.tolist())

        def save() -> None:
            """Wait for the last part, and begin to write the next."""
            nonlocal start, saved
            with interrupts.deferred():
                if writes:
                    writes.pop().result()
                if done:
                    writes.append(writer.submit(write, start, done.copy()))
                    start, saved = start + sum(len(each.kept) for each in done), time.monotonic()
                    done.clear()

        with ThreadPoolExecutor(1) as writer:
            try:
                for batch in self._batches(gap):
                    done.append(batch)
                    advance(len(batch.kept))
                    rows = len(done) * len(batch.kept)
                    if time.monotonic() - saved > SECONDS_PER_PART or rows >= ROWS_PER_PART:
                        save()
            finally:  # also on a signal, or at a broken image
                with interrupts.deferred():
                    while done or writes:
                        save()

    def _in_store_order(self, rows: range, order: Indices, kept: Any) -> Iterator[Features]:
        """Yield the `kept` features of a split. If the job had another order, a file sorts them."""
        blocks: Iterator[Features] = self.parts.read(self.job, "features", rows)
        with tempfile.TemporaryFile(dir=self.parts.folder) as file:
            if (np.diff(order) < 0).any():
                width = self.job.header.source.width
                for place, row in zip(order.tolist(), chain.from_iterable(blocks), strict=True):
                    file.seek(place * row.nbytes)
                    file.write(row.tobytes())
                file.seek(0)
                pieces = iter(partial(file.read, 4 * width * BLOCK_ROWS), b"")
                blocks = (np.frombuffer(each, np.float32).reshape(-1, width) for each in pieces)
            reached = 0
            for block in blocks:
                yield block[kept[reached : reached + len(block)]]
                reached += len(block)

    def assemble(self) -> tuple[FeaturesHeader, Splits]:
        """Return the store that the finished parts make, less any broken images."""
        header = self.job.header
        faults, fingerprints, least = (
            self.parts.column(self.job, name) for name in ("faults", "fingerprints", "least")
        )
        splits, skipped, start, non_negative = {}, [], 0, True
        for name, samples in self.splits.items():
            rows = range(start, start + len(samples))
            start = rows.stop
            places = rows.start + np.argsort(self._orders[name])
            kept = faults[places] == b""
            readable = replace(samples, fingerprints=fingerprints[places]).take(kept)
            splits[name] = readable, self._in_store_order(rows, self._orders[name], kept)
            if name == "val":
                list_skipped([fault.decode() for fault in faults[places][~kept]])
                continue
            if not kept.any():
                raise FecamError(f"none of the {name} images can be read", "check the files")
            non_negative &= bool(least[places][kept].min() >= 0)
            broken = samples.take(~kept)
            skipped += [
                Skipped(id=sample, label=header.class_names[label], reason=fault.decode())
                for sample, label, fault in zip(
                    broken.ids_of(), broken.labels, faults[places][~kept], strict=True
                )
            ]
        source = replace(header.source, non_negative=non_negative)
        return replace(header, source=source, skipped=skipped), splits
