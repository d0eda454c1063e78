"""Which value each setting has: `resolve` decides that for every stage, as a pure function.

A setting comes from the first of these that has it:

1. a flag (in Python, a keyword of the call, and then one of `Run`),
2. a line of fecam.toml,
3. the preset,
4. the choice that the stage's own output records,
5. what the stage's input was made with,
6. its default. That depends on the data, so it is filled in where the setting is used: in
   `classifier/formula.py`, `data/tasks.py`, `features/choice.py` and `training/start.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from pathlib import PurePath
from typing import Any

from fecam_cli.presets import find_preset
from fecam_cli.records import TRAINED
from fecam_cli.settings import Settings
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.features import FeaturesHeader
from fecam_cli.store.stats import StatsHeader

DEFAULT_DATASET = "digits"
TRAINING_SETTINGS = ("data", "protocol", "network", "training", "batch_size", "amp")
EXTRACTION_SETTINGS = ("data", "protocol", "network", "amp", "int8")
IMAGE_SETTINGS = ("data", "network", "training")  # those that make sense only with images

# Naming another data set or network makes the recorded choices in some groups meaningless.
_OUTDATES = {
    "dataset": ("data", "protocol"),
    "backbone": ("network", "training"),
    "checkpoint": ("network",),
}


class Origin(StrEnum):
    FLAG = auto()
    TOML = auto()
    PRESET = auto()
    RECORDED = auto()  # in the stage's own output
    INHERITED = auto()  # from the stage's input
    DEFAULT = auto()


class FeatureSource(Enum):
    IMAGES = auto()  # `extract` makes the feature store
    IMPORT = auto()
    OTHER_RUN = auto()
    NONE = auto()  # the classifier was taught by `add` or from Python, and needs no store


@dataclass(frozen=True)
class Resolved:
    """Some settings, and where each of them came from."""

    values: Settings = field(default_factory=Settings)
    origins: Mapping[str, Origin] = field(default_factory=dict)

    def then(self, origin: Origin, fallback: Settings) -> "Resolved":
        """Return these settings, with their gaps filled from `fallback`."""
        origins = dict.fromkeys(fallback.given(), origin) | dict(self.origins)
        return Resolved(self.values.over(fallback), origins)

    def only(self, *groups: str) -> "Resolved":
        values = self.values.only(*groups)
        return Resolved(values, {name: self.origins[name] for name in values.given()})

    def without(self, *groups: str) -> "Resolved":
        values = self.values.without(*groups)
        return Resolved(values, {name: self.origins[name] for name in values.given()})

    @property
    def chosen(self) -> Settings:
        """The settings that the user chose, now or earlier. An output records them as `given`."""
        unchosen = (Origin.INHERITED, Origin.DEFAULT)
        given = self.values.given().items()
        return Settings(**{k: v for k, v in given if self.origins[k] not in unchosen})


@dataclass(frozen=True, kw_only=True)
class Recorded:
    """What the files of a run say of how they were made."""

    backbone: CheckpointHeader | None = None
    training: CheckpointHeader | None = None  # of an unfinished one
    extraction: FeaturesHeader | None = None  # the last, be it whole, unfinished, damaged or gone
    store: FeaturesHeader | None = None  # of the whole feature store
    classifier: StatsHeader | None = None
    # Those checkpoints of other runs that any setting names, by path.
    other_checkpoints: Mapping[str, CheckpointHeader] = field(default_factory=dict)
    has_backbone_file: bool = False  # even a damaged one
    has_store_files: bool = False  # likewise
    is_extracting: bool = False
    shares_store: bool = False  # the store was named, and lies outside the run
    is_blank: bool = True  # no stage has left anything


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one call, for each stage that it may reach."""

    flags: Settings
    asked: Settings  # by the flags, fecam.toml and the preset
    from_toml: frozenset[str]  # the names of those that fecam.toml gives, or its preset
    training: Resolved
    extraction: Resolved
    tasks: Resolved  # with all that the feature store was made with
    classifier: Resolved
    feature_source: FeatureSource
    trains: bool  # whether `run` includes `train-base`


def resolve(flags: Settings, toml: Settings, recorded: Recorded) -> Config:
    """Return the settings of each stage. The paths in the arguments must be absolute."""
    asked = asked_for(flags, toml)
    by_toml = [Origin.TOML] if flags.preset else [Origin.TOML, Origin.PRESET]
    extraction = _for_extraction(asked, flags, recorded)
    feature_source = _feature_source(asked.values, flags, recorded)
    makes_features = feature_source is FeatureSource.IMAGES
    return Config(
        flags=flags,
        asked=asked.values,
        from_toml=frozenset(name for name, origin in asked.origins.items() if origin in by_toml),
        training=_for_training(asked, recorded),
        extraction=extraction,
        tasks=_for_tasks(asked, recorded),
        classifier=_for_classifier(asked, recorded),
        feature_source=feature_source,
        trains=makes_features and _trains(asked.values, extraction.values, recorded),
    )


def asked_for(flags: Settings, toml: Settings) -> Resolved:
    """Return what the user asks for now: the flags, then fecam.toml, then the preset."""
    if toml.adapt and flags.adapt is False:  # its training lines were meant for the adapters
        toml = toml.without("training")
    asked = Resolved().then(Origin.FLAG, flags).then(Origin.TOML, toml)
    if asked.values.preset:
        return asked.then(Origin.PRESET, find_preset(asked.values.preset).settings)
    return asked


def _still_valid(given: Mapping[str, Any], used: Mapping[str, Any], asked: Settings) -> Settings:
    """Return the choices `given` to an earlier output, less those that `asked` outdates.

    `used` has all the settings that the output was made with.
    """
    choices = Settings.recorded(given)
    for name, groups in _OUTDATES.items():
        if getattr(asked, name) not in (None, used.get(name)):
            choices = choices.without(*groups).over(choices.only("data_dir"))
    return choices


def _with_default_dataset(settings: Resolved, recorded: Recorded) -> Resolved:
    """Add the digits, but only in a blank run, where they cannot displace a user's work."""
    if recorded.is_blank:
        return settings.then(Origin.DEFAULT, Settings(dataset=DEFAULT_DATASET))
    return settings


def _for_training(asked: Resolved, recorded: Recorded) -> Resolved:
    """Return the settings of `train-base`. With no checkpoint, it follows the feature store."""
    settings = asked.only(*TRAINING_SETTINGS)
    checkpoint, extraction = recorded.training or recorded.backbone, recorded.extraction
    if checkpoint:
        given, used = checkpoint.given, checkpoint.settings
    elif extraction and extraction.source.network and extraction.source.network.training:
        given = used = extraction.source.network.training  # of a checkpoint that is gone
    elif extraction:
        groups = ("data", "protocol", "network") if asked.values.adapt else ("data", "protocol")
        given = used = Settings.recorded(extraction.settings).given(*groups)
    else:
        given = used = {}
    earlier = _still_valid(given, used, settings.values).only(*TRAINING_SETTINGS)
    return _with_default_dataset(settings.then(Origin.RECORDED, earlier), recorded)


def _for_extraction(asked: Resolved, flags: Settings, recorded: Recorded) -> Resolved:
    """Return the settings of `extract`, which also give a first `add` its network."""
    last = recorded.extraction
    network = last.source.network if last else None
    settings = _with_own_backbone(asked, flags, recorded).only(*EXTRACTION_SETTINGS, "machine")
    if last:
        earlier = _still_valid(last.given, last.settings, settings.values)
        settings = settings.then(Origin.RECORDED, earlier.only(*EXTRACTION_SETTINGS))
    was_trained = network is not None and network.trained_on is not None
    has_trained = recorded.has_backbone_file or recorded.training or was_trained
    if has_trained and not settings.values.given("backbone", "checkpoint"):
        settings = settings.then(Origin.RECORDED, Settings(backbone=TRAINED))

    in_use = _checkpoint_in_use(settings.values, recorded)
    if in_use and network and was_trained and in_use.weights != network.weights:
        # The backbone was trained again, perhaps on other data: follow it, and not the old store.
        for name in settings.values.given("data", "protocol"):
            if settings.origins[name] is Origin.RECORDED:
                settings = settings.without(name)
    if checkpoint := in_use or recorded.backbone:
        settings = settings.then(Origin.INHERITED, _data_of(checkpoint, settings.values.dataset))
    if in_use and in_use == recorded.backbone and not last:
        settings = settings.then(Origin.INHERITED, Settings(layers=in_use.settings.get("layers")))

    if last and settings.values.dataset in (None, last.settings.get("dataset")):
        settings = settings.then(Origin.INHERITED, Settings.recorded(last.settings).only("data"))
    if network and not network.preprocessing.draft:
        settings = settings.then(Origin.INHERITED, Settings(draft=False))  # a run keeps its pixels
    return _with_default_dataset(settings, recorded)


def _with_own_backbone(asked: Resolved, flags: Settings, recorded: Recorded) -> Resolved:
    """Return `asked`, with the run's trained backbone switched on or off where that is meant.

    The same `--backbone` may be given to `train-base` and to `extract`. It names the start of the
    training in one, and its outcome in the other.
    """
    own, last = recorded.backbone, recorded.extraction
    layers = Settings(layers=last.given.get("layers") if last else None)  # they outlast the switch
    flags_name_a_network = bool(flags.given("backbone", "checkpoint"))
    is_to_train = asked.values.trains and (flags.trains or not flags_name_a_network)
    if is_to_train or (own and _was_trained_from(own, asked.values)):
        trained = Settings(backbone=TRAINED).over(layers)
        return asked.without("backbone").then(Origin.RECORDED, trained)
    if own and own.adapts and asked.values.adapt is False:
        frozen = Settings.recorded(own.settings).only("network").without("layers")
        return asked.then(Origin.RECORDED, frozen.over(layers))
    return asked


def _was_trained_from(checkpoint: CheckpointHeader, asked: Settings) -> bool:
    """Return whether `asked` names the network that the checkpoint's training started from."""
    named = asked.given("backbone", "checkpoint")
    if checkpoint.adapts:
        same = bool(named) and named.items() <= checkpoint.settings.items()
        return same and asked.trains is not False
    is_bare_architecture = "." not in named.get("backbone", "")  # a tag names pretrained weights
    return is_bare_architecture and named == {"backbone": checkpoint.settings["backbone"]}


def _checkpoint_in_use(settings: Settings, recorded: Recorded) -> CheckpointHeader | None:
    """Return the checkpoint of `train-base` that these settings extract with, if they use one."""
    others = recorded.other_checkpoints
    if settings.backbone != TRAINED:
        return others.get(settings.backbone or "") or others.get(settings.checkpoint or "")
    if recorded.has_backbone_file or recorded.training or not recorded.extraction:
        return recorded.backbone
    network = recorded.extraction.source.network  # such as that of the run whose store this is
    return others.get(network.file or "") if network else None


def _data_of(checkpoint: CheckpointHeader, dataset: str | None) -> Settings:
    """Return the settings of the data and the tasks that a checkpoint hands on to `dataset`."""
    trained = Settings.recorded(checkpoint.settings).without("upper_bound")
    if dataset is None or PurePath(dataset).name == PurePath(trained.dataset or "").name:
        return trained.only("data", "protocol")
    return trained.only("test_fraction", "split_seed")  # it may be the same data, renamed


def _fitted_choices(asked: Settings, recorded: Recorded) -> Settings:
    """Return the choices that the classifier records. One from fecam.toml goes with its line."""
    if recorded.classifier is None:
        return Settings()
    stats = recorded.classifier
    choices = _still_valid(stats.given, stats.settings, asked)
    return replace(choices, **dict.fromkeys(stats.from_file))


def _for_tasks(asked: Resolved, recorded: Recorded) -> Resolved:
    """Return the settings that cut the feature store into tasks."""
    settings = asked.only("protocol")
    earlier = _fitted_choices(settings.values, recorded).only("protocol")
    of_store = Settings.recorded(recorded.store.settings if recorded.store else {})
    return settings.then(Origin.RECORDED, earlier).then(Origin.INHERITED, of_store)


def _for_classifier(asked: Resolved, recorded: Recorded) -> Resolved:
    """Return the classifier's settings. One that no store was fitted for keeps its method."""
    settings, stats = asked.only("classifier"), recorded.classifier
    earlier = _fitted_choices(settings.values, recorded).only("classifier")
    if stats and stats.features is None:
        earlier = earlier.over(Settings(method=stats.formula.method))
    return settings.then(Origin.RECORDED, earlier)


def _feature_source(asked: Settings, flags: Settings, recorded: Recorded) -> FeatureSource:
    """Return where the run's feature store comes from."""
    stats, last = recorded.classifier, recorded.extraction
    has_features = recorded.has_store_files or recorded.is_extracting
    if stats and stats.features is None and not (has_features or asked.dataset):
        return FeatureSource.NONE
    if last and last.source.is_imported and not flags.given(*IMAGE_SETTINGS):
        return FeatureSource.IMPORT
    knows_images = asked.given(*IMAGE_SETTINGS) or recorded.backbone or recorded.training or stats
    if recorded.shares_store and (recorded.has_store_files or not knows_images):
        return FeatureSource.OTHER_RUN
    return FeatureSource.IMAGES


def _trains(asked: Settings, extraction: Settings, recorded: Recorded) -> bool:
    """Return whether the run trains: if asked to, if it uses its own backbone, or on the digits."""
    if asked.trains is not None:
        return asked.trains
    if asked.upper_bound:
        return True
    if extraction.backbone == TRAINED:
        return _checkpoint_in_use(extraction, recorded) in (None, recorded.backbone)
    if asked.given("backbone", "checkpoint") or recorded.extraction:
        return False
    from fecam_cli.data.builtin import builtin_name  # it loads Pillow, which `fit` does not need

    return builtin_name(extraction.dataset or "") == DEFAULT_DATASET
