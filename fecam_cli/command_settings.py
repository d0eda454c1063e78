"""Which settings each command takes, and when it would ignore one of those and so refuses it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fecam_cli.errors import UsageError
from fecam_cli.settings import COLUMNS, FIELDS, GROUPS, Settings, flag, names_in, spelling_hint

_RUNNING_A_NETWORK = ("device", "batch_size", "workers", "amp", "compile")
_READING_IMAGES = ("checkpoint", "skip_broken", *COLUMNS, *_RUNNING_A_NETWORK)
_CHOOSING_A_NETWORK = ("network", "int8")
_ADAPTING = ("adapt", "epochs", "lr", "weight_decay", "seed")
_TRAINING = ("data", "protocol", "network", "training", *_RUNNING_A_NETWORK)
_RECORDED_BY_ADD = ("min_confidence", "index")
READING_A_FILE = ("checkpoint_key", "pooling", "pixel_norm")  # what weights may leave open
FORMULA = ("recipe", "tukey", "gamma1", "gamma2", "normalize", "merge")

# Names of settings, and of their groups. They are the command's flags, and its method's keywords.
# `embed` and `assign` are methods with no command.
TAKES: dict[str, tuple[str, ...]] = {
    "add": ("network", *_ADAPTING, "classifier", *_RECORDED_BY_ADD, "int8", *_READING_IMAGES),
    "sort": (*_CHOOSING_A_NETWORK, "answers", "index", "skip_broken", *_RUNNING_A_NETWORK),
    "teach": (*_CHOOSING_A_NETWORK, "answers", *_RUNNING_A_NETWORK),
    "embed": (*_CHOOSING_A_NETWORK, "index", *_READING_IMAGES),
    "assign": (*_CHOOSING_A_NETWORK, *_READING_IMAGES),
    "improve": ("backbone", *READING_A_FILE, "img_size", "layers", "adapt", *_READING_IMAGES),
    "relabel": _READING_IMAGES,
    "remove": _READING_IMAGES,
    "rename": (),
    "combine": (),
    "forget": (),
    "undo": (),
    "redo": (),
    "predict": ("answers", "int8", *_READING_IMAGES),
    "serve": ("answers", "checkpoint", "device", "amp", "int8"),
    "bundle": ("checkpoint", "answers", "int8"),
    "export": ("checkpoint", "answers"),
    "train-base": ("preset", *_TRAINING),
    "extract": ("run", "data", "protocol", "network", "machine"),
    "fit": ("run", "protocol", "classifier", "min_confidence", "device"),
    "evaluate": ("run", "classifier", "answers", "int8", *_READING_IMAGES),
    "run": tuple(group for group in GROUPS if group not in ("exemplars", "answers", "photos")),
    "status": ("features",),
    "init": GROUPS,
    "inspect": ("data_dir", *COLUMNS, "test_fraction", "split_seed", "seed", "scenario"),
    "fetch": ("preset", "dataset", "data_dir", "backbone"),
    "import": ("features",),
    "tune": ("run", "protocol", "device"),
    "compare": ("run", *_TRAINING, *FORMULA, "rank", "exemplars"),
    "ablate": ("run", "protocol", *FORMULA, "device"),
    "table": (),
}


def settings_for(command: str, keywords: Mapping[str, Any]) -> Settings:
    """Return keywords as settings. It refuses one that the command does not take."""
    taken = names_in(*TAKES[command])
    values = {}
    for name, value in keywords.items():
        if name not in FIELDS:
            hint = spelling_hint(name, taken)
            raise UsageError(f"there is no setting '{name}'", hint)
        if name not in taken:
            raise UsageError(f"`fecam {command}` has no use for {flag(name)}", "leave it out")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        values[name] = value.item() if getattr(value, "ndim", None) == 0 else value  # from NumPy
    settings = Settings(**values)
    settings.check_task_sizes()
    return settings


@dataclass(frozen=True)
class NoEffect:
    """A situation in which some settings would be ignored."""

    settings: Collection[str]  # by name or by group
    reason: str  # completes "… would have no effect, as …"
    remedy: str = "leave that out"
    even_if_off: bool = False  # otherwise, 0 and "off" ask for nothing, and so pass

    def refuse(self, flags: Settings) -> None:
        """Raise an error if `flags` has any of the settings."""
        given = flags.given(*self.settings) if self.settings else {}
        ignored = [name for name, value in given.items() if value or self.even_if_off]
        if ignored:
            typed = flags.only(*ignored).as_flags()
            raise UsageError(f"{typed} would have no effect, as {self.reason}", self.remedy)


# The situations whose settings are always the same. The others are made where they arise: the
# settings that a method does not have, and those that a scenario overrules.
NO_TABLE = NoEffect(COLUMNS, "the images are not read from a table")
OWN_TEST_SPLIT = NoEffect(("test_fraction", "split_seed"), "the data has a test split of its own")
NO_DATASET = NoEffect(("data_dir",), "no data set is named", "add --dataset or --preset")
NO_TRAINING = NoEffect(("training",), "this run trains no backbone")
NOT_ADAPTING = NoEffect(("training", "seed"), "nothing is trained", "leave it out, or add --adapt")
NOTHING_TO_TRAIN = NoEffect(("training", "seed"), "nothing is trained")
TOO_LATE_TO_ADAPT = NoEffect(
    ("adapt",),
    "the run's classes would no longer fit the network",
    "leave it out, and then use `fecam improve`, which adapts it and learns them again",
)
LAYERS_IN_TRAINING = NoEffect(
    ("layers",), "training does not depend on it", "give it to `fecam extract`"
)
NOT_AN_UPPER_BOUND = NoEffect(
    ("upper_bound",), "the backbone was not trained so", "give it to `fecam train-base`"
)
TASKS_ON_A_CURRENT_STORE = NoEffect(
    ("protocol",), "the store is current, and serves all tasks", "give that to `fecam fit`"
)
TASKS_WITHOUT_FEATURES = NoEffect(("protocol",), "the classifier has no features to cut into tasks")
SCORING_A_FOLDER = NoEffect(("features", "preset"), "the photos are scored instead")
SCORING_THE_STORE = (
    NoEffect(("checkpoint", "skip_broken", *COLUMNS), "no image is read"),
    NoEffect(("int8",), "the stored features are scored", "name a folder", even_if_off=True),
    NoEffect(("answers",), "only a folder's photos are called unknown", even_if_off=True),
)
FEATURES_FROM_ELSEWHERE = NoEffect(
    ("data", "network", "training", "batch_size", "amp"), "the features come from a named store"
)
SEVERAL_SEEDS = NoEffect(("seed",), "--seeds takes its place", even_if_off=True)
LISTING_PRESETS = NoEffect(GROUPS, "--list only shows the presets", even_if_off=True)
