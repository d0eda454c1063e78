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


def _unfinished(folder: Path) -> str | None:
    parts = Parts(folder)
    if not (plan := parts.plan()):
        return None
    return f"the extraction into {folder} is unfinished; {parts.describe_missing(plan)}"


def no_store(folder: Path) -> FecamError:
    return FecamError(
        _unfinished(folder)
        or f"there are no features in {folder}: check the path, make them with `fecam extract`, "
        "or bring your own with `fecam import FILE.npz`"
    )


def open_store(folder: Path) -> FeatureStore:
    if not store_exists(folder):
        raise no_store(folder)
    if unfinished := _unfinished(folder):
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
