"""`import`: make the feature store from features that were computed elsewhere."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.features.array_files import read_features
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request
from fecam_cli.store.features import Features, FeaturesHeader, in_blocks
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


def import_features(request: Request, paths: Sequence[Path]) -> None:
    source, splits, val = read_features(paths)
    with plan_to_write(request) as plan:
        held, old = plan.held, plan.held.store and plan.held.store.header.source
        same = old and old.samples == source.samples
        if same and held.store and held.store.header.val_samples == val and not request.redo:
            log.info("%s is current", held.folder)
            return
        if held.is_shared and held.has_store and not request.settings.features:
            raise UsageError(f"{held.folder} is shared: to replace it, name it with --features")
        if plan.extract.damage and not request.force:
            raise plan.extract.damage
        if old and not (same or request.force):
            raise FecamError(
                f"{held.folder} holds other features ({old.describe()}): "
                "add --force to replace it, or choose another --run-dir"
            )
        names, domains = splits["train"][0].class_names, splits["train"][0].domain_names
        gone = held.forgotten_among(names, aloud=True) if held.owns_store else ()

        def stored(split: str) -> tuple[Samples, Iterator[Features]]:
            (samples, rows), features = splits[split][0].without(gone), splits[split][1]
            order = samples.grouped() if split == "train" else np.arange(len(samples))
            return samples.take(order), (features[block] for block in in_blocks(rows[order]))

        header = FeaturesHeader(
            identity=source.identity,
            source=source,
            class_names=names,
            domain_names=domains,
            val_samples=val,
        )
        with sole_writer(held.folder):
            held.replace_store(header.without(gone), {split: stored(split) for split in splits})
