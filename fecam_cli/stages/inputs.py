"""Opening the files of earlier stages. A missing one names the command that makes it."""

import logging
from pathlib import Path

from fecam_cli.data.protocol import Listing
from fecam_cli.errors import FecamError
from fecam_cli.store.features import FeatureStore, SplitFile, store_exists
from fecam_cli.store.parts import Parts
from fecam_cli.store.run import Run
from fecam_cli.store.stats import StatsFile

log = logging.getLogger(__name__)


def open_store(folder: Path) -> FeatureStore:
    parts = Parts(folder)
    plan = parts.plan()
    unfinished = (
        plan and f"the extraction into {folder} is unfinished; {parts.describe_missing(plan)}"
    )
    if not store_exists(folder):
        raise FecamError(
            unfinished
            or f"there are no features in {folder}: check the path, make them with "
            "`fecam extract`, or bring your own with `fecam import FILE.npz`"
        )
    if unfinished:
        log.warning("using the earlier features, as %s", unfinished)
    return FeatureStore(folder)


def open_stats(run: Run) -> StatsFile:
    if not run.stats.exists():
        raise FecamError(
            f"{run.stats} is missing: make it with `fecam fit`, or from photos with `fecam add`"
        )
    return StatsFile(run.stats)


def stored_listing(split: SplitFile) -> Listing:
    return Listing(
        class_names=split.about.class_names,
        domain_names=split.about.domain_names,
        ids=split.ids,
        labels=split.labels,
        domains=split.column("domains"),
    )
