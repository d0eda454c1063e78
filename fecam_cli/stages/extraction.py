"""Computing a feature store in parts, alone or as one of several shards."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import timm
import torch

from fecam_cli import interrupts, machine, progress
from fecam_cli.backbones.inference import Extractor
from fecam_cli.data.protocol import plan_tasks
from fecam_cli.errors import FecamError, counted
from fecam_cli.records import Source, digest
from fecam_cli.settings import Settings
from fecam_cli.stages import decoding, leaks, networks
from fecam_cli.stages.datasets import Survey, listing
from fecam_cli.stages.request import Request
from fecam_cli.store.features import Features, FeaturesHeader, Samples, Skipped, write_store
from fecam_cli.store.files import sole_writer
from fecam_cli.store.parts import Parts, Plan

log = logging.getLogger(__name__)

SECONDS_PER_PART = 20
ROWS_PER_PART = 32_768


@dataclass
class Extraction:
    request: Request
    given: Settings
    settings: Settings
    data: Survey
    folder: Path
    extractor: Extractor = field(init=False)
    plan: Plan = field(init=False)

    @property
    def parts(self) -> Parts:
        return Parts(self.folder)

    def prepare(self, choice: networks.Choice, begun: Plan | None) -> None:
        """Load the network, which is the one that any work already `begun` was done with."""
        settings, dataset = self.data.settings.over(self.settings), self.data.dataset
        if begun and (network := begun.header.source.network):
            backbone = networks.reload(network, self.request)
            settings = settings.over(Settings(amp=begun.header.settings["amp"]))
        else:
            backbone = networks.load(choice, settings)
        if backbone.network.trained_on:
            leaks.check_split(backbone.network, self.data.settings, dataset.class_names)
            if self.given.given("tasks"):
                tasks, _ = plan_tasks(listing(dataset, dataset.train), settings)
                leaks.check_tasks(backbone.network, tasks)
        self.extractor, network = networks.start(backbone, settings)

        amp, size = network.precision != "float32", network.preprocessing.size
        # Task flags are handed on to `fit`. Those in fecam.toml are not, as it may yet change.
        own = dict.fromkeys(
            set(self.request.from_file) & (settings.given("tasks").keys() - {"scenario"})
        )
        resolved = replace(settings.without("machine"), amp=amp, img_size=size, **own)
        how = msgspec.to_builtins(network.preprocessing)
        header = FeaturesHeader(
            identity=digest(self.data.digest, network.weights, how, network.precision),
            given=replace(self.given, **own).given(),
            settings=resolved.given() | {"backbone": choice.name or network.name},
            source=Source(
                dataset=dataset.name,
                samples=self.data.digest,
                sizes={name: len(split) for name, split in dataset.splits.items()},
                network=network,
                width=self.extractor.width,
                non_negative=False,  # not known until the end
            ),
            class_names=dataset.class_names,
            domain_names=dataset.domain_names,
            versions={"torch": str(torch.__version__), "timm": timm.__version__},
        )
        shards = int(settings.shard.split("/")[1]) if settings.shard else machine.world_size()
        self.plan = Plan(header=header, shards=shards)

    def run(self, still_needed: Callable[[], bool]) -> bool:
        index, count = map(int, (self.settings.shard or "0/1").split("/"))
        team = machine.world_size()
        rows = self.plan.share(index * team + machine.rank(), count * team)
        alone = count * team == 1
        # Shards work side by side, and take turns only to begin and to put the store together.
        with ExitStack() as turn:
            if alone:
                turn.enter_context(sole_writer(self.request.run.root))
            turn.enter_context(sole_writer(self.folder))
            if not still_needed():
                return machine.rank() == 0
            self._begin()
            if not alone:
                turn.close()
            self._compute(self.parts.missing(self.plan, rows), len(rows))
            if not alone:
                turn.enter_context(sole_writer(self.folder))
            return self._finish()

    def _begin(self) -> None:
        begun = self.request.existing(self.parts.plan_file, lambda _: self.parts.plan())
        ours = self.plan.header
        if not begun or begun.header.identity != ours.identity:
            if begun and not self.request.force and self.plan.shards > 1:
                raise FecamError(
                    f"the shards in {self.folder} cannot be mixed with this one, as "
                    + self._mismatch(begun.header.source)
                )
            self.parts.discard()
        self.parts.begin(self.plan)

    def _mismatch(self, theirs: Source) -> str:
        ours, anew = self.plan.header.source, "add --force to start all shards anew"
        if theirs.samples != ours.samples:
            return f"the images have changed since: {anew}"
        if (network := networks.require(theirs.network)).file and (
            network.weights != networks.require(ours.network).weights
        ):
            return f"the weights have changed since: {anew}"
        # Shards that began at the same moment may have chosen differently.
        return f"they use {network.describe()} in {network.precision}: run it again, or {anew}"

    def _compute(self, gaps: list[range], share: int) -> None:
        left = sum(map(len, gaps))
        if left < share:
            log.info("Resuming: %s already done", counted(share - left, "image"))
        source = self.plan.header.source
        log.info(
            "Extracting %s of %s, on %s",
            counted(left, "image"),
            source.describe(),
            self.extractor.hardware,
        )
        with progress.track("Extracting", share, "images", share - left) as advance:
            for gap in gaps:
                self._fill(gap, advance)

    def _fill(self, gap: range, advance: Callable[[int], None]) -> None:
        network = networks.require(self.plan.header.source.network)
        images = (self.data.image(row) for row in gap)
        size = self.extractor.batch_size
        done: list[tuple[Features, Any, list[str]]] = []
        start, saved = gap.start, time.monotonic()

        def save() -> None:
            nonlocal start, saved
            with interrupts.deferred():
                features, prints, faults = map(np.concatenate, zip(*done, strict=True))
                done.clear()
                self.parts.add(self.plan, start, features, prints, faults.tolist())
                start, saved = start + len(features), time.monotonic()

        try:
            for batch in decoding.decode(images, network.preprocessing, size, self.settings):
                done.append((self.extractor(batch.pixels), batch.fingerprints, batch.faults))
                advance(len(batch.pixels))
                if time.monotonic() - saved > SECONDS_PER_PART or len(done) * size >= ROWS_PER_PART:
                    save()
        finally:  # also on a signal, or at a broken image
            if done:
                save()

    def _finish(self) -> bool:
        begun = self.parts.plan()
        if not begun or begun.header.identity != self.plan.header.identity:
            log.info("Another process has finished or replaced this extraction")
            return False
        if self.parts.missing(self.plan):
            rest = "the last process to end writes the store"
            rest = self.parts.describe_missing(self.plan) if self.settings.shard else rest
            log.info("This share is done; %s", rest)
            return False
        header = self._assemble()
        self.parts.discard()
        decoding.list_skipped([each.reason for each in header.skipped])
        train, test = header.source.sizes.values()
        log.info(
            "Wrote %s: %s training and %s test samples of width %d",
            self.folder,
            f"{train:,}",
            f"{test:,}",
            header.source.width,
        )
        return True

    def _assemble(self) -> FeaturesHeader:
        plan, names = self.plan, self.plan.header.class_names
        faults, prints, least = (
            self.parts.column(plan, name) for name in ("faults", "fingerprints", "least")
        )
        whole = faults == b""

        def blocks(rows: range) -> Iterator[Features]:
            reached = rows.start
            for block in self.parts.read(plan, "features", rows):
                yield block[whole[reached : reached + len(block)]]
                reached += len(block)

        splits: dict[str, tuple[Samples, Iterator[Features]]] = {}
        skipped, start = [], 0
        for name, samples in self.data.samples.items():
            rows = range(start, start := start + len(samples.labels))
            kept = whole[rows.start : rows.stop]
            if not kept.any():
                raise FecamError(f"none of the {name} images can be read: check the files")
            skipped += [
                Skipped(id=sample.decode(), label=names[label], reason=fault.decode())
                for sample, label, fault in zip(
                    samples.ids[~kept], samples.labels[~kept], faults[rows][~kept], strict=True
                )
            ]
            splits[name] = replace(samples, fingerprints=prints[rows]).take(kept), blocks(rows)
        source = replace(
            plan.header.source,
            sizes={name: len(samples.labels) for name, (samples, _) in splits.items()},
            non_negative=bool(least[whole].min() >= 0),
        )
        header = replace(plan.header, source=source, skipped=skipped)
        write_store(self.folder, header, splits)
        return header
