"""Stage 2: images to features. This module decides what is wanted; `extraction` computes it."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fecam_cli import machine
from fecam_cli.errors import FecamError
from fecam_cli.records import TRAINED
from fecam_cli.settings import Settings
from fecam_cli.stages import networks
from fecam_cli.stages.datasets import DEFAULT_DATASET, Survey, survey
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.checkpoint import CheckpointHeader, read_checkpoint_header
from fecam_cli.store.features import (
    FeaturesHeader,
    FeatureStore,
    read_store_header,
    salvage_header,
    store_exists,
)
from fecam_cli.store.parts import Parts, Plan

log = logging.getLogger(__name__)

GROUPS = ("data", "tasks", "network")


@dataclass(frozen=True)
class Wanted:
    """The store that the settings ask for, as far as that is known without a network."""

    request: Request
    given: Settings
    settings: Settings
    choice: networks.Choice

    @cached_property
    def data_at_hand(self) -> Survey | None:
        """Features outlive their images, and checking on them is no reason for a download."""
        try:
            return survey(self.settings, download=False)
        except FecamError:
            return None

    def changes(self, header: FeaturesHeader) -> list[str]:
        """The settings in which a store differs from this one."""
        network = header.source.network
        if network is None:
            return [f"it was imported from {header.source.dataset}"]
        asked = replace(
            self.settings.only("data", "network"),
            dataset=None if self._same_data(header) else self.settings.dataset or DEFAULT_DATASET,
            backbone=None if self.choice.name == network.name else self.choice.name,
            checkpoint=None,  # weights are known by their digest, wherever they lie
            amp=self.settings.amp,
        )
        if "split_seed" not in header.settings:  # the data brings its own split
            asked = replace(asked, split_seed=None, test_fraction=None)
        found = differences(header.settings, asked.given())
        own_backbone = self.choice.file == self.request.run.backbone  # retrained, it is just stale
        if not (found or own_backbone) and self._new_weights(header):
            found.append(f"the weights are now those in {self.choice.file}")
        return found

    def _same_data(self, header: FeaturesHeader) -> bool:
        """A data set may be moved, or named in another way."""
        if (self.settings.dataset or DEFAULT_DATASET) == header.settings["dataset"]:
            return True
        return self.data_at_hand is not None and self.data_at_hand.digest == header.source.samples

    def _new_weights(self, header: FeaturesHeader) -> bool:
        network = header.source.network
        return network is not None and self.choice.weights not in (None, network.weights)

    def staleness(self, header: FeaturesHeader) -> str | None:
        """What has happened to the inputs of a store with the same settings."""
        if self._new_weights(header):
            return "the backbone's weights have changed"
        if self.data_at_hand and self.data_at_hand.digest != header.source.samples:
            return "the images have changed"
        return None


def _inherited(settings: Settings, checkpoint: CheckpointHeader | None) -> Settings:
    """With the data and the tasks that the backbone was trained on."""
    if checkpoint is None:
        return settings
    trained = replace(Settings.recorded(checkpoint.settings), upper_bound=None)
    if settings.dataset is None or Path(settings.dataset).name == Path(str(trained.dataset)).name:
        return settings.over(trained.only("data", "tasks"))
    # It may still be the same data under another name, which must keep its split.
    return settings.over(
        Settings(test_fraction=trained.test_fraction, split_seed=trained.split_seed)
    )


def wanted(request: Request, earlier: FeaturesHeader | None) -> Wanted:
    request, run = networks.preferring_trained(request), request.run
    given = request.remembered(request.chosen(*GROUPS, earlier=earlier), "amp", earlier=earlier)
    choice = networks.choose(run, given)
    network = earlier.source.network if earlier else None
    if network and network.trained_on:
        named = given.checkpoint or given.backbone not in (None, TRAINED)
        if not (named or run.backbone.exists()):  # such as another run's store
            choice = networks.Choice(TRAINED, Path(str(network.file)))
        elif choice.checkpoint and choice.weights != network.weights:
            # The backbone was retrained, perhaps on other data: follow it, not the old store.
            given = request.settings.only("data", "tasks").over(given.without("data", "tasks"))

    checkpoint = choice.checkpoint
    if not checkpoint and run.backbone.exists():  # it still says which data the run is on
        checkpoint = read_checkpoint_header(run.backbone)
    settings = _inherited(given, checkpoint)
    if earlier and settings.dataset in (None, earlier.settings.get("dataset")):
        settings = settings.over(Settings.recorded(earlier.settings).only("data"))
    return Wanted(request, given, settings.over(request.settings.only("machine")), choice)


def held(request: Request, folder: Path) -> tuple[FeaturesHeader | None, Plan | None]:
    """The finished store, and the plan of an unfinished one."""
    parts = Parts(folder)
    plan = request.existing(parts.plan_file, lambda _: parts.plan())
    return request.existing(folder, read_store_header), plan


def latest_header(
    folder: Path, header: FeaturesHeader | None, plan: Plan | None
) -> FeaturesHeader | None:
    """What the last extraction was asked for, be it unfinished, whole or damaged."""
    return plan.header if plan else header or salvage_header(folder)


def explain(want: Wanted, folder: Path, header: FeaturesHeader) -> str | None:
    """Why a finished store is stale, with the counts of the images that differ."""
    reason = want.staleness(header)
    if reason and (data := want.data_at_hand) and data.digest != header.source.samples:
        with FeatureStore(folder) as store:
            return f"{reason} ({data.changes_since(store)})"
    return reason


def is_needed(want: Wanted, folder: Path, header: FeaturesHeader | None, plan: Plan | None) -> bool:
    """Whether to extract. Raises where that would replace work made with other settings."""
    request = want.request
    if plan and not want.changes(plan.header):
        return True
    if header and not want.changes(header):
        if reason := explain(want, folder, header):
            log.info("%s is stale: %s", folder, reason)
        elif not request.redo:
            unchecked = "" if want.data_at_hand else " (its images are no longer there)"
            log.info("%s is current%s", folder, unchecked)
            unheard = differences(header.settings, request.flags.given("tasks"))
            if unheard and not request.in_pipeline:
                log.warning("one store serves all tasks: give the task flags to `fecam fit`")
            return False
    elif earlier := header or (plan.header if plan else None):
        request.allow_changes(folder, want.changes(earlier))
    return True


def extract(request: Request) -> bool:
    """Returns whether the store is ready, in just one of the processes that share the work."""
    folder = request.features()
    header, plan = seen = held(request, folder)
    want = wanted(request, latest_header(folder, header, plan))
    if store_exists(folder) and not (header or want.settings.dataset):
        raise FecamError(
            f"the damaged {folder} names no images to extract again: give --dataset and "
            "--backbone, or repeat `fecam import FILE.npz --force`"
        )
    if not is_needed(want, folder, header, plan):
        return machine.rank() == 0
    networks.check_present(want.choice, request.run)
    data = want.data_at_hand or survey(want.settings)

    from fecam_cli.stages.extraction import Extraction

    resumable = plan and not want.changes(plan.header) and not want.staleness(plan.header)
    job = Extraction(want.request, want.given, want.settings, data, folder)
    job.prepare(want.choice, plan if resumable else None)

    def still_needed() -> bool:
        now = held(request, folder)
        return now == seen or is_needed(want, folder, *now)

    return job.run(still_needed)
