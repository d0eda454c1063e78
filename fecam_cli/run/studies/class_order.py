"""One class order of a comparison: its images, its tasks, its base checkpoint and its features.

The run's own checkpoint and store serve where they suit. Others are made by the same stages, in a
folder of their own, so that nothing is replaced and jobs for other seeds need not wait.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fecam_cli import machine
from fecam_cli.command_settings import FEATURES_FROM_ELSEWHERE
from fecam_cli.data import leaks
from fecam_cli.data.dataset import Dataset
from fecam_cli.records import TRAINED, Task, digest
from fecam_cli.run import pipeline
from fecam_cli.run.config import Config, Origin, Resolved, resolve
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.protocol import choose_tasks, split_into_tasks
from fecam_cli.run.stages import train_base
from fecam_cli.run.stages.datasets import dataset_at_hand, fetch_dataset, refuse_idle_data_flags
from fecam_cli.run.writer import Writer
from fecam_cli.settings import DEFAULT_SEED, Settings
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_MAKE_FEATURES = FEATURES_FROM_ELSEWHERE.settings


def agreed(value: Value) -> Value:
    """Return the value that the first of torchrun's processes has."""
    if machine.world_size() == 1:
        return value
    from fecam_cli.training import distributed  # torch takes seconds to import

    distributed.wait_for_all()
    return distributed.from_first(value)


def config_on_store(context: Context) -> tuple[Config, StatsHeader | None]:
    """Return the settings for a study of the store, and the classifier that they follow.

    A classifier that was fitted on other features has no say.
    """
    files = context.files
    fitted = None if files.is_fitted_on_other_features else files.stats
    recorded = replace(files.recorded(context.asked), classifier=fitted)
    return resolve(context.flags, context.toml, recorded), fitted


class ClassOrder(ExitStack):
    """A context manager, which closes its files at the end. It makes each thing when first asked.

    If it `has_learners`, or a flag names images or a network, the features are those of the very
    base that the settings give. Otherwise the run's store serves as it is, unless that would leak.
    """

    def __init__(self, context: Context, seed: int | None, has_learners: bool) -> None:
        super().__init__()
        flags, tasks = context.flags, config_on_store(context)[0].tasks.values
        if seed is not None:
            flags = replace(flags, seed=seed)
            if tasks.scenario == "domain" and not tasks.class_order:
                flags = replace(flags, class_order="shuffled")  # or seeds would not change it
        self.context = self.enter_context(context.reopened(flags=flags, force=False, rebuild=False))
        self.config, self.fitted = config_on_store(self.context)
        self.seed, self._has_learners = seed, has_learners

    @staticmethod
    def for_seeds(
        context: Context, seeds: Sequence[int], has_learners: bool = False
    ) -> list["ClassOrder"]:
        """Return the order of each seed, or the run's own if there are none."""
        orders = [ClassOrder(context, seed, has_learners) for seed in seeds]
        return orders or [ClassOrder(context, None, has_learners)]

    @property
    def preset(self) -> str | None:
        """The preset whose published figures go with the results."""
        return self.config.asked.preset or (
            self.fitted.settings.get("preset") if self.fitted else None
        )

    # The images

    def _with_runs_tasks(self, settings: Settings) -> Settings:
        """Fill in the tasks and the split that the run has used so far on the same data."""
        files = self.context.files
        for header in (files.backbone or files.training, files.last_extraction):
            if header and header.settings.get("dataset") == settings.dataset:
                earlier = Settings.recorded(header.settings).only("split_seed", "init_cls")
                settings = self.config.tasks.chosen.only("protocol").over(settings).over(earlier)
        # Seeds are to change the class order, and not which images are the test images.
        return settings.over(Settings(split_seed=DEFAULT_SEED))

    def _with_runs_network(self, settings: Settings) -> Settings:
        """Fill in the pretrained network of the run's store, unless the settings mean another."""
        files, named = self.context.files, settings.given("backbone", "checkpoint")
        last = None if files.backbone or files.training else files.last_extraction
        if last is None or last.source.network is None:
            return settings
        if named and (settings.trains or not named.items() <= last.given.items()):
            return settings
        settings = settings.over(Settings.recorded(last.given).only("network"))
        network = last.source.network  # without its tag, a name would mean training from scratch
        return settings if network.file else replace(settings, backbone=network.name)

    @cached_property
    def _asked(self) -> Resolved:
        """The settings of `train-base`, with the choices of later stages where it has none."""
        asked = self.config.training
        return replace(asked, values=self._with_runs_network(self._with_runs_tasks(asked.values)))

    @cached_property
    def dataset(self) -> Dataset:
        dataset = fetch_dataset(self.context, self._asked)
        refuse_idle_data_flags(self.context.flags, dataset)
        return dataset

    @cached_property
    def training(self) -> Settings:
        """The flags with which `train-base` gives this order's base."""
        split = self.dataset.settings.only("split_seed", "test_fraction")
        chosen = self._asked.values.without("split_seed", "test_fraction").over(split)
        return chosen.over(self.context.asked.only("device", "workers", "compile"))

    @cached_property
    def protocol(self) -> tuple[list[Task], Settings]:
        """The tasks of the data set, and their settings with the defaults filled in."""
        train = self.dataset.train
        tasks, used = split_into_tasks(self.config, train, self.training)
        excluded = self.context.files.excluded_among(train.class_names)
        return [task for task in (each.without(excluded) for each in tasks) if task.classes], used

    # The base

    def _in(self, directory: RunDirectory, flags: Settings, force: bool = False) -> Context:
        """Return the context for running a stage in the run, or in one of its bases."""
        changes = {"flags": flags, "own_flags": Settings(), "force": force}
        return self.context.reopened(directory=directory, writer=Writer(directory), **changes)

    @cached_property
    def _own_folder(self) -> RunDirectory:
        choices = self.training.given("network", "training", "upper_bound", "batch_size", "amp")
        base, train = self.protocol[0][0], self.dataset.train
        samples = [train.ids_of(train.rows(base, name)) for name in base.classes]
        name = digest(self.dataset.name, base.classes, samples, choices)[:8]
        return self.context.directory.base(f"seed-{self.training.seed_or_default}-{name}")

    def runs_own_base(self) -> CheckpointHeader | None:
        """Return the header of the run's checkpoint, finished or not, if it is this order's.

        Unlike `train-base`, it lets no change of the images pass: they may be test images by now.
        """
        with self._in(self.context.directory, self.training) as context:
            header = context.files.training or context.files.backbone
            suits = header and train_base.state(context).condition in ("current", "unfinished")
            if not (header and suits and train_base.is_trained_on(context, header, self.dataset)):
                return None
        has_base_classes = header.trained_on.classes == self.protocol[0][0].classes
        return (
            header if has_base_classes or header.left_frozen or self.training.upper_bound else None
        )

    @property
    def schedule_of_runs_base(self) -> Settings:
        """The choices for the training that the user made earlier, and has not repeated now."""
        origins = self._asked.only("training", "batch_size").origins
        return self._asked.values.only(*(k for k in origins if origins[k] is Origin.RECORDED))

    @cached_property
    def _trains_for_features(self) -> bool:
        """Whether the frozen features come from the base checkpoint, as they would in `run`."""
        from fecam_cli.training.start import starts_pretrained  # torch takes seconds to import

        if self.training.trains is not None:
            return self.training.trains
        own = self.context.files.backbone
        has_trained_it = own is not None and own.given.get("backbone") == self.training.backbone
        return has_trained_it or not starts_pretrained(self.training)

    def _train_in(self, directory: RunDirectory) -> None:
        if agreed(directory.training.exists() or not directory.backbone.exists()):
            pipeline.run_train_base(self._in(directory, self.training))

    @cached_property
    def checkpoint(self) -> Path:
        """The base checkpoint. A run that has nothing yet gets it as its own."""
        run, own = self.context.directory, self._own_folder
        if not agreed(self.runs_own_base() is not None):
            self._train_in(own)
            if machine.rank() == 0 and self._trains_for_features and self.context.files.is_blank:
                with self.context.reopened().locked() as context:
                    if context.files.is_blank:
                        with context.writer.changing(context.files) as change:
                            change.link(own.backbone, run.backbone)
        directory = run if agreed(self.runs_own_base() is not None) else own
        self._train_in(directory)
        return directory.backbone

    # The features

    def _extraction_flags(self, directory: RunDirectory) -> Settings:
        flags = self.training.without("protocol", "training", "batch_size")
        flags = flags.over(self.training.only("scenario"))
        if not self._trains_for_features:
            return flags
        flags = flags.without("network").over(flags.only("layers"))
        if self.checkpoint == directory.backbone:
            return replace(flags, backbone=TRAINED)
        return replace(flags, checkpoint=str(self.checkpoint.resolve()))

    def _can_use_runs_store(self) -> bool:
        """Return whether the run's store is this order's, or would be if it were made."""
        run = self.context.directory
        if self._trains_for_features and self.checkpoint != run.backbone:
            return False
        with self._in(run, self._extraction_flags(run)) as context:
            state, files = pipeline.state_of("extract", context), context.files
            if state.obstacle or state.condition not in ("current", "missing", "unfinished"):
                return False
            is_free = not files.has_stats_file and (self._trains_for_features or not files.backbone)
            return state.condition == "current" or is_free

    def _made_features(self) -> tuple[FeatureStore, list[Task], Settings]:
        tasks, used = self.protocol
        is_runs = agreed(self._can_use_runs_store())
        directory = self.context.directory if is_runs else self._own_folder
        flags = self._extraction_flags(directory)
        with self._in(directory, flags, force=not is_runs) as context:
            if agreed(pipeline.state_of("extract", context).condition != "current"):
                pipeline.run_extract(context)
        agreed(None)  # whichever process ends last puts the store together
        store = self.enter_context(self._in(directory, flags)).files.require_store()
        leaks.check_tasks(store.header.source.network, tasks)
        made_with = Settings.recorded(store.header.settings).without("protocol")
        return store, tasks, used.over(made_with)

    def _store_is_of_another_base(self) -> bool:
        """Return whether the run's store comes from a base that a learner would not start from.

        That counts only once `compare` has trained bases here. Until then the store is what the
        user made by hand, and the rows should agree with `evaluate`.
        """
        files, has_bases = self.context.files, self.context.directory.compare_work.exists()
        network = files.store.header.source.network if files.store else None
        if not (has_bases and network and files.backbone):
            return False
        if network.weights != files.backbone.weights:
            return False
        at_hand = dataset_at_hand(self.context, self._asked.values)
        return at_hand is not None and self.runs_own_base() is None

    def _runs_features(self) -> tuple[FeatureStore, list[Task], Settings]:
        store = self.context.files.require_store()
        return store, *choose_tasks(self.config, self.context.files, store, self.fitted)

    @cached_property
    def features(self) -> tuple[FeatureStore, list[Task], Settings]:
        """A store, the tasks on it, and all settings so far with their defaults."""
        context, files = self.context, self.context.files
        names_images = context.asked.dataset or files.backbone or files.training
        is_yet_to_extract = names_images and not (files.has_store_files or files.extraction_job)
        if files.shares_store or context.asked.features:
            if not self._has_learners:
                FEATURES_FROM_ELSEWHERE.refuse(context.own_flags)
        elif (
            self._has_learners
            or is_yet_to_extract
            or context.flags.given(*_MAKE_FEATURES)
            or self._store_is_of_another_base()
        ):
            return self._made_features()
        try:
            return self._runs_features()
        except leaks.LeakError:
            if not dataset_at_hand(self.context, self._asked.values):
                raise
            log.info(
                "The run's backbone has seen later classes of these tasks, so they get another"
            )
            return self._made_features()

    @property
    def open_store(self) -> FeatureStore | None:
        """The store, if any row has needed it."""
        return self.features[0] if "features" in vars(self) else None

    def is_runs_store(self, store: FeatureStore) -> bool:
        return not store.folder.is_relative_to(self.context.directory.compare_work)
