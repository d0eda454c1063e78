"""Stage 2: images to features. This module decides what is wanted; `extraction` computes it."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fecam_cli.errors import FecamError
from fecam_cli.records import TRAINED
from fecam_cli.settings import Settings
from fecam_cli.stages import networks
from fecam_cli.stages.datasets import DEFAULT_DATASET, Survey, survey
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.checkpoint import read_checkpoint_header
from fecam_cli.store.features import FeaturesHeader, FeatureStore, read_store_header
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
    def data(self) -> Survey:
        return survey(self.settings)

    @cached_property
    def data_at_hand(self) -> Survey | None:
        """Features outlive their images, and checking on them is no reason for a download."""
        try:
            self.__dict__["data"] = survey(self.settings, download=False)
        except FecamError:
            return None
        return self.data

    def changes(self, header: FeaturesHeader) -> list[str]:
        """The settings in which a store differs from this one."""
        network = header.source.network
        if network is None:
            return [f"it was imported from {header.source.dataset}"]
        asked = self.settings.given("data", "network") | self.request.settings.given("machine")
        asked = {name: asked[name] for name in asked.keys() - _MACHINE_ONLY}
        asked.setdefault("dataset", DEFAULT_DATASET)
        asked.pop("checkpoint", None)  # weights are known by their digest, wherever they lie
        asked["backbone"] = self.choice.name or header.settings["backbone"]
        if asked["backbone"] == network.name:
            del asked["backbone"]
        if "split_seed" not in header.settings:  # the data brings its own split
            asked = {k: v for k, v in asked.items() if k not in ("split_seed", "test_fraction")}
        moved = asked["dataset"] != header.settings["dataset"] and self.data_at_hand
        if moved and moved.digest == header.source.samples:
            del asked["dataset"]
        found = differences(header.settings, dict(sorted(asked.items())))
        other_file = self.settings.checkpoint or self.choice.name != TRAINED
        if other_file and str(self.choice.file) != str(network.file) and self._new_weights(header):
            found.append(f"the weights were {network.file or network.name}, now {self.choice.file}")
        return found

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


_MACHINE_ONLY = {"device", "batch_size", "workers", "compile", "shard"}


def wanted(request: Request, earlier: FeaturesHeader | None) -> Wanted:
    request = networks.preferring_trained(request)
    given = request.chosen(*GROUPS, earlier=earlier and earlier.given)
    choice = networks.choose(request.run, given)
    checkpoint = choice.checkpoint
    if not checkpoint and request.run.backbone.exists():  # it still says which data the run is on
        checkpoint = read_checkpoint_header(request.run.backbone)
    settings = given
    for source in (checkpoint, earlier):
        recorded = Settings.recorded(source.settings if source else {})
        if settings.dataset in (None, recorded.dataset):
            groups = ("data", "tasks") if source is checkpoint else ("data",)
            settings = settings.over(replace(recorded.only(*groups), upper_bound=None))
    return Wanted(request, given, settings.over(request.settings.only("machine")), choice)


def held(request: Request, folder: Path) -> tuple[FeaturesHeader | None, Plan | None]:
    """The finished store, and the plan of an unfinished one."""
    parts = Parts(folder)
    plan = request.existing(parts.plan_file, lambda _: parts.plan())
    return request.existing(folder, read_store_header), plan


def explain(want: Wanted, folder: Path, header: FeaturesHeader) -> str | None:
    """Why a finished store is stale, with the counts of the images that differ."""
    reason = want.staleness(header)
    if reason and want.data_at_hand and want.data.digest != header.source.samples:
        with FeatureStore(folder) as store:
            return f"{reason} ({want.data.changes_since(store)})"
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
            return False
    elif earlier := header or (plan and plan.header):
        request.allow_changes(folder, want.changes(earlier))
    return True


def extract(request: Request) -> bool:
    """Returns whether the store is ready, which it is not while other shards are missing."""
    folder = request.features()
    header, plan = seen = held(request, folder)
    want = wanted(request, plan.header if plan else header)
    if not is_needed(want, folder, header, plan):
        return True
    networks.check_present(want.choice, request.run)

    from fecam_cli.stages.extraction import Extraction

    resumable = plan and not want.changes(plan.header) and not want.staleness(plan.header)
    job = Extraction(want.request, want.given, want.settings, want.data, folder)
    job.prepare(want.choice, plan if resumable else None)

    def still_needed() -> bool:
        now = held(request, folder)
        return now == seen or is_needed(want, folder, *now)

    return job.run(still_needed)
