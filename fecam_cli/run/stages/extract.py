"""The state of the feature store."""

import logging
import shlex
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fecam_cli.data import leaks
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.features.choice import Choice, choose_backbone
from fecam_cli.features.loading import network_differences
from fecam_cli.records import TRAINED
from fecam_cli.run.stages import Verdict
from fecam_cli.run.stages.images import ImageStage
from fecam_cli.settings import COLUMNS, Settings, differences
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import FeaturesHeader, FeatureStore, salvage_header
from fecam_cli.store.files import DamagedFileError

log = logging.getLogger(__name__)

GROUPS = ("data", "tasks", "network", "amp", "int8")
ON_IMAGES = ("data", "network", "training")


def _names_start_of(own: CheckpointHeader, settings: Settings) -> bool:
    """Whether the settings name the network that the run's own backbone was made from."""
    named = settings.given("backbone", "checkpoint")
    if own.adapts:
        return (
            bool(named) and settings.trains is not False and named.items() <= own.settings.items()
        )
    return named == {"backbone": own.settings["backbone"]} and "." not in named["backbone"]


class Extract(ImageStage):
    name = "extract"
    takes = ("features",)

    @property
    def output(self) -> Path:
        return self.held.folder

    @cached_property
    def fitted_on(self) -> FeaturesHeader | None:
        """The store that the classifier would have, as far as its own header tells."""
        if (stats := self.held.stats) is None:
            return None
        settings = Settings.recorded(stats.settings).only(*GROUPS)
        settings = replace(settings, **dict.fromkeys(stats.from_file))
        exact = stats.source.network and stats.source.network.precision == "float32"
        values = settings.over(Settings(amp=False if exact else None)).given()
        return FeaturesHeader(identity="", given=values, settings=values, source=stats.source)

    @cached_property
    def record(self) -> FeaturesHeader | None:
        """What the last extraction was asked for, be it unfinished, whole, damaged or deleted."""
        held = self.held
        latest = held.job or held.store
        return (
            held.moved(latest.header if latest else salvage_header(self.output)) or self.fitted_on
        )

    @property
    def is_unused(self) -> bool:
        """Whether the classifier came from `add` or from Python, and nothing asks for a store."""
        held = self.held
        alone = held.stats and held.stats.features is None and not (held.has_store or held.job)
        return bool(alone and not self.request.settings.dataset)

    @property
    def is_imported(self) -> bool:
        """Whether the features come from a file, and no flag asks for images instead."""
        request, record = self.request, self.record
        replaced = request.flags.given(*ON_IMAGES) or (request.redo and request.settings.dataset)
        return bool(record and record.source.sizes and not record.source.network and not replaced)

    @property
    def imported_files(self) -> list[Path]:
        """The files that the features came from, if they are still there."""
        if not (self.record and self.is_imported):
            return []
        source = self.record.source
        files = [
            self.run.locate(Path(f)) for f in (source.file or source.dataset, *source.other_files)
        ]
        return files if all(file.is_file() for file in files) else []

    @property
    def is_input(self) -> bool:
        """Whether `run` takes the store as it is: one that was imported, or another run's."""
        held = self.held
        described = self.request.settings.given(*ON_IMAGES) or held.backbone or held.training
        borrowed = held.is_shared and (held.has_store or not (described or held.stats))
        return self.is_imported or borrowed

    @property
    def is_read_only(self) -> bool:
        """Whether the store is another run's, which only `extract --features` may replace."""
        named = self.request.settings.features and not self.request.in_pipeline
        missing = self.is_imported and not self.held.has_store
        return self.held.is_shared and self.is_input and not (named or missing)

    @cached_property
    def given(self) -> Settings:
        """The user's choices, with `--backbone resnet18` read as the run's own ResNet-18."""
        request, settings, own = self.request, self.request.settings, self.held.backbone
        typed = request.flags.given("backbone", "checkpoint") and not request.in_pipeline
        planned = settings.trains and (request.flags.adapt or not typed)
        layers = settings.layers or (self.record.given.get("layers") if self.record else None)
        if planned or (own and _names_start_of(own, settings)):
            request = request.with_flags(backbone=TRAINED, layers=layers)
        elif own and own.adapts and settings.adapt is False:
            start = replace(Settings.recorded(own.settings).only("network"), layers=layers)
            request = request.with_flags(**settings.only("network").over(start).given())
        given = request.resolve(*GROUPS, earlier=self.record)
        network = self.record and self.record.source.network
        if not given.given("backbone", "checkpoint") and (
            self.run.backbone.exists() or self.held.training or (network and network.trained_on)
        ):
            given = replace(given, backbone=TRAINED)
        return given

    @cached_property
    def choice(self) -> Choice:
        file, network = self.run.backbone, self.record and self.record.source.network
        if network and network.trained_on and not (file.exists() or self.held.training):
            theirs = Path(str(network.file))  # such as that of the run whose store this is
            file = theirs if theirs.exists() or self.held.is_shared else file
        return choose_backbone(self.given, file).following(network or None)

    @cached_property
    def settings(self) -> Settings:
        """The user's choices, then the data and tasks of the backbone, then those of the store."""
        settings, record = self.given, self.record
        checkpoint = self.held.moved(self.choice.checkpoint) or self.held.backbone
        if record and self._is_retrained(record):  # perhaps on other data, so follow it
            settings = self.request.settings.only("data", "tasks").over(
                settings.without("data", "tasks")
            )
        if checkpoint:
            trained = Settings.recorded(checkpoint.settings).without("upper_bound")
            same = (
                Path(settings.dataset or str(trained.dataset)).name
                == Path(str(trained.dataset)).name
            )
            # Otherwise it may still be the same data under another name, which must keep its split.
            groups = ("data", "tasks") if same else ("test_fraction", "split_seed")
            settings = settings.over(trained.only(*groups))
        if checkpoint and self.choice.file == self.run.backbone and not record:
            settings = settings.over(Settings.recorded(checkpoint.settings).only("layers"))
        if record and settings.dataset in (None, record.settings.get("dataset")):
            settings = settings.over(Settings.recorded(record.settings).only("data"))
        if record and (network := record.source.network) and not network.preprocessing.draft:
            settings = settings.over(Settings(draft=False))  # a run keeps its pixels
        return settings.over(self.request.settings.only("machine"))

    def _has_new_weights(self, header: FeaturesHeader) -> bool:
        network = header.source.network
        return network is not None and self.choice.has_other_weights(network)

    def _is_retrained(self, header: FeaturesHeader) -> bool:
        trained = header.source.network and header.source.network.trained_on
        return bool(trained and self.choice.checkpoint and self._has_new_weights(header))

    def _network_changes(self, header: FeaturesHeader, asked: Settings) -> list[str]:
        if (network := header.source.network) is None:
            return [f"it was imported from {header.source.dataset}"]
        # Weights are known by their digest, wherever they lie.
        backbone = None if self.choice.name == network.name else self.choice.name
        found = network_differences(header.settings, network, asked, backbone)
        if not (found or self.choice.file == self.run.backbone) and self._has_new_weights(header):
            found.append(f"the weights are now those in {self.choice.file or self.choice.folder}")
        return found

    def changes(self, header: FeaturesHeader) -> list[str]:
        """The settings in which a store differs from the one that is asked for."""
        asked = self.settings.only("data", "amp") if "dataset" in header.settings else Settings()
        naming = ("dataset", *COLUMNS)
        if differences(header.settings, asked.given(*naming)) and self._has_same_images(header):
            asked = asked.without(*naming)  # it has moved, or is named in another way
        if "split_seed" not in header.settings:  # the data brings its own split
            asked = asked.without("split_seed", "test_fraction")
        return differences(header.settings, asked.given()) + self._network_changes(
            header, self.settings
        )

    def check_ahead(self) -> None:
        """Raise now what would keep the stage from replacing its store after a training."""
        changes = self.changes(self.record) if self.held.store and self.record else []
        self.check_force(Verdict("stale", changes, needs_force=bool(changes)))

    def _has_same_images(self, header: FeaturesHeader) -> bool:
        return self.data_at_hand is not None and self.data_at_hand.digest == header.source.samples

    def staleness(self, header: FeaturesHeader) -> list[str]:
        """What has happened to the inputs of a store with the same settings."""
        if self._has_new_weights(header):
            return ["the backbone's weights have changed"]
        if not self.data_at_hand:
            return []
        if self._has_same_images(header):
            same = header.val_samples in (None, self.data_at_hand.val_digest)
            return [] if same else ["the validation images have changed"]
        if not self.held.store or self.held.job:
            return ["the images have changed"]
        gone = self.held.forgotten_among(self.data_at_hand.train.class_names)
        now = [split.without(gone)[0] for split in self.data_at_hand.splits.values()][:2]
        return [f"the images have changed ({_count_changes(self.held.store, now)})"]

    def summary(self) -> str | None:
        if job := self.held.job:
            return job.header.source.describe()
        if store := self.held.store:
            skipped = f"; {counted(len(store.header.skipped), 'broken image')} skipped"
            text = f"{store.header.source.describe()}; {store.header.describe()}"
            return text + skipped * bool(store.header.skipped)
        return None

    def judge(self) -> Verdict:
        held, record = self.held, self.record
        if self.is_unused:
            error = FecamError(
                f"{self.run.stats} was not fitted on a data set, so there are no stages to run: "
                "try `fecam predict`, give --dataset, or choose another --run-dir"
            )
            return Verdict("unused", obstacle=error)
        if self.is_imported or self.is_read_only:
            return self._judge_input()
        changes = self.changes(record) if record else []
        if changes and (held.has_store or held.job or self.request.in_pipeline):
            verdict = Verdict("stale", changes, needs_force=True)
        elif record and (held.store or held.job) and (reasons := self.staleness(record)):
            verdict = Verdict("stale", reasons)
        elif held.job:
            keep = [f"deleting {held.parts.folder} keeps the earlier features"] * bool(held.store)
            verdict = Verdict("unfinished", [held.parts.describe_missing(held.job), *keep])
        elif held.store:
            verdict = Verdict(
                "current", [] if self.data_at_hand else ["its images are no longer there"]
            )
        else:
            verdict = Verdict("missing")
        if verdict.state != "current" or self.request.redo:
            self.check_weights()
        elif record and not self.request.in_pipeline:
            asked = self.request.settings.given("tasks")
            others = [name for name, value in asked.items() if value != record.settings.get(name)]
            self.request.refuse(
                others, "the store is current, and serves all tasks: give that to `fecam fit`"
            )
        if verdict.state != "current" or self.request.redo or self.data_at_hand:
            self.check_data()
        if (checkpoint := self.choice.checkpoint) and (data := self.data_at_hand):
            trained = Settings.recorded(checkpoint.settings)
            leaks.check_split(checkpoint.trained_on, trained, data.settings, data.train.class_names)
        if held.added and (fitted := self.fitted_on):
            others = self._network_changes(fitted, self.settings.without("draft"))
            others = others or ["the backbone's weights have changed"] * self._has_new_weights(
                fitted
            )
            if others:
                verdict = replace(
                    verdict, loss=f"the features that go with the added {some(held.added)}"
                )
            if others and verdict.state in ("missing", "stale"):
                verdict = replace(verdict, reasons=verdict.reasons or others, needs_force=True)
        return verdict

    def _judge_input(self) -> Verdict:
        """The state of a store that is not made from images here."""
        held, store = self.held, self.held.store
        if store and not self.request.redo:
            if self.is_imported:
                return Verdict("current", ["it was imported"])
            if changes := self.changes(held.moved(store.header)):
                raise FecamError(
                    f"the store {self.output} was made with other settings ({'; '.join(changes)}): "
                    "leave those settings out, or leave out --features"
                )
            stale = [f"it is shared, so it stays though {r}" for r in self.staleness(store.header)]
            return Verdict("current", stale)
        if self.is_read_only and store:
            raise UsageError(f"{self.output} is shared: to replace it, name it with --features")
        if self.is_read_only or not self.imported_files:
            raise self.damage or FecamError(
                f"{self._absence()}: check the path, or make them again from their images or file"
            )
        return Verdict("current" if store else "missing")

    def check_weights(self) -> None:
        file = self.choice.file
        if file is None or file.is_file():
            return
        if file != self.run.backbone:
            raise UsageError(f"there is no weights file {file}: check the path")
        if self.held.training:
            raise FecamError(
                f"the backbone's training is unfinished: {self.plan.train_base.advice()}"
            )
        raise FecamError(f"{file} is missing: {self.plan.train_base.advice()}")

    def line(self, force: bool) -> str:
        if files := self.imported_files:
            return (
                super().line(force).replace(self.name, shlex.join(["import", *map(str, files)]), 1)
            )
        job, state = self.held.job, self.verdict.state
        shards = self.held.parts.missing_shards(job) if job and state == "unfinished" else []
        force = force or bool(job and state == "stale")
        return super().line(force) + "".join(f" --shard {shard}" for shard in shards[:1])

    def repair(self, error: DamagedFileError) -> str | None:
        if error.path.parent == self.held.parts.folder and self.held.job:
            return f"`{super().line(False)}`"  # the part has been removed
        return super().repair(error)

    def _absence(self) -> str:
        if job := self.held.job:
            missing = self.held.parts.describe_missing(job)
            return f"the extraction into {self.output} is unfinished; {missing}"
        return f"there are no features in {self.output}"

    def absence(self) -> FecamError:
        """The error of a later stage that finds no store."""
        if self.damage or (self.verdict.obstacle and self.is_input):
            return self.damage or FecamError(self.advice())
        blank = ", or bring your own with `fecam import FILE.npz`" * self.held.is_blank
        return FecamError(f"{self._absence()}: {self.advice()}{blank}")

    def require(self) -> FeatureStore:
        """The store, for a later stage to read."""
        if self.held.store is None:
            raise self.absence()
        if self.held.job:
            log.warning("using the earlier features, as %s", self._absence())
        return self.held.store


def _count_changes(store: FeatureStore, now: list[Samples]) -> str:
    """How many images were added, removed and changed since a store was made."""

    def signed(splits: list[Samples]) -> dict[tuple[int, str], int]:
        return {
            (index, sample): signature
            for index, split in enumerate(splits)
            for sample, signature in zip(
                split.ids_of(), np.asarray(split.file_signatures).tolist(), strict=True
            )
        }

    before, after = signed([store.train.samples, store.test.samples]), signed(now)
    old = {sample for _, sample in before} | {each.id for each in store.header.skipped}
    new = {sample for _, sample in after}
    counts = {
        "added": len(new - old),
        "removed": len(old - new),
        "changed": sum(after.get(key, signature) != signature for key, signature in before.items()),
    }
    found = [f"{count:,} {what}" for what, count in counts.items() if count]
    return ", ".join(found) or "in their labels, their split or a file that is left out"
