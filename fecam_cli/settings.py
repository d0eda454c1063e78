"""Every setting, declared once. Flags, `fecam.toml` and the reference are made from this."""

import difflib
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, Self

from fecam_cli.errors import UsageError
from fecam_cli.limits import MAX_IMAGE_SIZE

DEFAULT_SEED = 1993
DEFAULT_MINUTES = 15  # of `improve`
DEFAULT_MEMORY = 2000  # exemplars
DEFAULT_RUN_DIR = "fecam-run"
# Each is a module of that name in classifier/methods/ or evaluation/baselines/.
METHODS = ("fecam", "fecam-common", "fecam-diagonal", "fecam-pooled", "ncm")
BASELINES = ("lda", "fetril", "deesil", "ranpac", "finetune", "joint", "mensink")
# The methods that train the network on every task. Each is a module in training/learners/.
LEARNERS = (
    *("finetune-network", "ewc", "lwf", "lwf-mc", "muc", "sdc", "pass", "il2a", "ssre", "l2p"),
    *("replay", "icarl", "wa", "bic", "podnet", "coil", "der", "memo", "foster"),
    "fecam-drift",
)
COLUMNS = ("image_column", "label_column")
PIXEL_NORMS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
    "half": ((0.5,) * 3, (0.5,) * 3),  # gives -1 to 1
    "none": ((0.0,) * 3, (1.0,) * 3),
    "bytes": ((0.0,) * 3, (1 / 255,) * 3),  # gives 0 to 255
}
WHOLE_RANGE = "0:65535"  # the `--levels` that a 16-bit image has by default
# Values that mean the same as leaving their setting out.
NEUTRAL: dict[str, object] = {
    "layers": "last",
    "rank": 0,
    "adapt": False,
    "int8": False,
    "head": "cosine",
}
_TASK_SIZES = ("init_cls", "increment")  # `tasks` is the other way to give them
_NO_EFFECT_ON_OUTPUT = ("data_dir", "skip_broken")

_NUMBER = r"-?\d*\.?\d+"


@dataclass(frozen=True)
class Rule:
    """What a setting's value must be."""

    kind: type
    expected: str  # completes "must be …"
    holds: Callable[[Any], object] = lambda _: True
    metavar: str | None = None
    tidy: Callable[[Any], Any] = lambda value: value  # gives one spelling to what means the same


def one_of(*choices: str) -> Rule:
    return Rule(str, "one of " + ", ".join(choices), choices.__contains__, "|".join(choices))


def whole(least: int, most: int = 2**32 - 1) -> Rule:
    upper = f" to {most}" if most < 2**31 else " up"
    return Rule(int, f"a whole number from {least}{upper}", lambda n: least <= n <= most, "N")


def text(metavar: str) -> Rule:
    return Rule(str, "a name or a path, in quotes", bool, metavar)


def pattern(regex: str, expected: str, metavar: str) -> Rule:
    return Rule(str, expected, re.compile(regex).fullmatch, metavar)


def _is_shard(value: str) -> bool:
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    return match is not None and int(match[1]) < int(match[2])


def _is_power(value: str) -> bool:
    number = re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", value)
    return value == "off" or (number is not None and math.isfinite(float(value)))


def _is_resize(value: str) -> bool:
    match = re.fullmatch(r"(\d+)(x\1)?", value)
    return match is not None and 0 < int(match[1]) <= 2 * MAX_IMAGE_SIZE


def pixel_norm(value: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the deviation of each channel, for pixels from 0 to 1."""
    if value in PIXEL_NORMS:
        return PIXEL_NORMS[value]
    mean, std = (tuple(map(float, part.split(","))) for part in value.split("/"))
    return mean, std


def _is_pixel_norm(value: str) -> bool:
    three = ",".join([_NUMBER] * 3)
    return value in PIXEL_NORMS or bool(
        re.fullmatch(f"{three}/{three}", value) and min(pixel_norm(value)[1]) > 0
    )


def _is_levels(value: str) -> bool:
    match = re.fullmatch(f"({_NUMBER}):({_NUMBER})", value)
    return value == "stretch" or (match is not None and float(match[1]) < float(match[2]))


def _as_float(value: object) -> object:
    return float(value) if type(value) is int else value


def _as_text(value: object) -> object:
    return show(value) if type(value) in (int, float) else value


def _as_list(value: object) -> str:
    """Return a list from TOML, or one typed with commas or spaces, as "1,2,3" in rising order."""
    items = map(str, value) if isinstance(value, list) else re.findall(r"[^\s,]+", str(value))
    return ",".join(sorted(set(items), key=lambda item: (len(item), item)))


SWITCH = Rule(bool, "true or false")
AMOUNT = Rule(float, "a number from 0 up", lambda x: 0 <= x < math.inf, "X", _as_float)
RATE = Rule(float, "a number above 0", lambda x: 0 < x < math.inf, "X", _as_float)
FRACTION = Rule(float, "a number between 0 and 1", lambda x: 0 < x < 1, "X")
CHANCE = Rule(float, "a number from 0 to 1, such as 0.8", lambda x: 0 <= x <= 1, "P", _as_float)
SIDE = whole(4, MAX_IMAGE_SIZE)
POWER = Rule(str, "a power such as 0.5, or off", _is_power, "POWER|off", _as_text)
DEVICE = pattern(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, cuda, cuda:N or mps", "DEVICE")
SHARD = Rule(str, "I/N with I from 0 to N-1, such as 0/4", _is_shard, "I/N")
PIXEL_NORM = Rule(
    str,
    f"one of {', '.join(PIXEL_NORMS)}, or means and deviations such as 0.5,0.5,0.5/0.2,0.2,0.2",
    _is_pixel_norm,
    "NAME|M,M,M/S,S,S",
)
LEVELS = Rule(str, "stretch, or two levels such as 900:1200", _is_levels, "BLACK:WHITE|stretch")
RESIZE = Rule(str, "a side such as 256, or a square such as 92x92", _is_resize, "N|NxN", _as_text)
LAYERS = Rule(
    str,
    "auto, last, or layers from 1 up such as 6,9,12",
    re.compile(r"auto|([1-9]\d{0,3},)*([1-9]\d{0,3}|last)").fullmatch,
    "auto|last|N,N,…",
    _as_list,
)


def setting(group: str, rule: Rule, help: str) -> Any:
    """Declare a field of `Settings`."""
    return field(default=None, metadata={"group": group, "rule": rule, "help": help})


def flag(name: str) -> str:
    """Return the flag of a setting, such as --img-size for "img_size"."""
    return "--" + name.replace("_", "-")


def show(value: object) -> str:
    """Return a value as it would be typed. A number reads back as the same number."""
    if type(value) is float:
        return repr(value).removesuffix(".0")
    return "unset" if value is None else str(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. `None` leaves a setting to the next source, or to its default."""

    preset: str | None = setting(
        "run", text("NAME"), "One of the paper's experiments: its settings and its figures."
    )
    features: str | None = setting(
        "run", text("DIR"), "Feature store to use. Default: features/ in the run directory."
    )

    dataset: str | None = setting(
        "data", text("NAME-OR-PATH"), "A known data set, a folder or a file. Default: digits."
    )
    data_dir: str | None = setting(
        "data", text("DIR"), "Where known data sets lie or are downloaded to."
    )
    image_column: str | None = setting(
        "data", text("NAME"), "The column of a list, Parquet file or shard that has the images."
    )
    label_column: str | None = setting("data", text("NAME"), "The column that has the labels.")
    test_fraction: float | None = setting(
        "data", FRACTION, "Share held out where the data has no test split. Default: 0.2."
    )
    split_seed: int | None = setting("data", whole(0), "Seed of that split. Default: --seed.")
    skip_broken: bool | None = setting(
        "data", SWITCH, "List unreadable images and go on without them."
    )

    init_cls: int | None = setting(
        "protocol", whole(0), "Classes in the base task; 0 for equal tasks. Default: half."
    )
    increment: int | None = setting(
        "protocol", whole(1), "Classes in each later task. Default: a fifth of the rest."
    )
    tasks: int | None = setting(
        "protocol", whole(1), "That many tasks of equal size, or as near as the classes allow."
    )
    seed: int | None = setting(
        "protocol", whole(0), "Seed of the class order, the shots and training. Default: 1993."
    )
    class_order: str | None = setting(
        "protocol",
        text("shuffled|natural|FILE"),
        "Order of classes or domains. Default: shuffled; for domains, natural.",
    )
    scenario: str | None = setting(
        "protocol", one_of("class", "domain"), "Whether tasks bring new classes or new domains."
    )
    shots: int | None = setting(
        "protocol", whole(0), "Training images per class after the base task. Default: 0, for all."
    )
    shot_lists: str | None = setting(
        "protocol", text("DIR"), "Take the later tasks and their shots from session_N.txt files."
    )
    upper_bound: bool | None = setting(
        "protocol", SWITCH, "Train the backbone on all classes: a bound, not a result."
    )

    backbone: str | None = setting(
        "network",
        text("NAME"),
        "The network: trained, vit_b16_in21k, a timm name, hf:NAME, or a weights or ONNX file.",
    )
    checkpoint: str | None = setting(
        "network", text("FILE"), "Local weights: from train-base, or a checkpoint for --backbone."
    )
    checkpoint_key: str | None = setting(
        "network",
        text("KEY"),
        "One of several networks in a checkpoint, or outputs of an ONNX file.",
    )
    stem_pool: str | None = setting(
        "network",
        one_of("max", "none"),
        "What follows a checkpoint's 3x3 stem. Default: max above 64 pixels.",
    )
    pooling: str | None = setting(
        "network",
        one_of("token", "mean"),
        "The feature of a ViT's checkpoint or ONNX file. Default: what the file tells.",
    )
    img_size: int | None = setting(
        "network", SIDE, "Side of the network's input. Default: the backbone's."
    )
    resize: str | None = setting(
        "network", RESIZE, "Shorter side (or both sides) before the centre crop."
    )
    interpolation: str | None = setting(
        "network", one_of("bilinear", "bicubic"), "Resizing filter. Default: the backbone's."
    )
    pixel_norm: str | None = setting(
        "network",
        PIXEL_NORM,
        f"Pixel mean and deviation to use instead: {', '.join(PIXEL_NORMS)} or numbers.",
    )
    levels: str | None = setting(
        "network",
        LEVELS,
        "Black and white in 16-bit and float images; stretch takes each one's own.",
    )
    draft: bool | None = setting(
        "network",
        SWITCH,
        "Decode JPEGs above 2 megapixels at a smaller scale. Default: in new runs.",
    )
    layers: str | None = setting(
        "network", LAYERS, "The layers whose outputs are joined into the feature. Default: last."
    )
    adapt: bool | None = setting(
        "training", SWITCH, "Tune the network to your images with small adapters, if that helps."
    )
    epochs: int | None = setting(
        "training",
        whole(0),
        "Epochs; 0 makes `run` skip training. Default: 200, digits 2; if pretrained, about 4.",
    )
    lr: float | None = setting(
        "training", RATE, "Highest learning rate. Default: 0.1; if pretrained, far less."
    )
    weight_decay: float | None = setting(
        "training", AMOUNT, "Weight decay. Default: 0.0005; for adapters 0."
    )
    pretrained: bool | None = setting(
        "training", SWITCH, "Start from pretrained weights. Default: where the name has a tag."
    )
    stem: str | None = setting(
        "training",
        one_of("small", "small-pool", "standard"),
        "A ResNet's first layers: 3x3, 3x3 with a max-pool, or unchanged. Default: by image size.",
    )
    augment: str | None = setting(
        "training",
        one_of("cifar", "jitter", "crop", "shift", "imagenet", "mild"),
        "Default: by image size; if pretrained, mild.",
    )
    head: str | None = setting(
        "training", one_of("cosine", "linear"), "The head that training uses. Default: cosine."
    )
    train_size: int | None = setting(
        "training", SIDE, "Side of the training crop. Default: --img-size."
    )

    method: str | None = setting(
        "classifier", one_of(*METHODS), "Default: fecam; for `add`, fecam-pooled."
    )
    recipe: str | None = setting(
        "classifier",
        one_of("algorithm1", "resnet", "vit"),
        "Default: resnet for features that are never negative, else vit.",
    )
    tukey: str | None = setting("classifier", POWER, "Power of Tukey's transform; 0 is the log.")
    gamma1: float | None = setting("classifier", AMOUNT, "Shrinkage of the diagonal.")
    gamma2: float | None = setting("classifier", AMOUNT, "Shrinkage of the other entries.")
    normalize: str | None = setting(
        "classifier", one_of("correlation", "determinant", "none"), "Scaling of each covariance."
    )
    merge: str | None = setting(
        "classifier", one_of("exact", "halves"), "How a returning class is merged. Default: exact."
    )
    rank: int | None = setting(
        "classifier", whole(0), "Directions that each class of fecam-pooled keeps; 0 for all."
    )

    memory: int | None = setting(
        "exemplars", whole(0), "Old images that a method with exemplars keeps. Default: 2000."
    )

    strictness: float | None = setting(
        "answers", AMOUNT, "Above 1, more images are unknown; below, fewer; at 0, none. Default: 1."
    )
    min_confidence: float | None = setting(
        "answers", CHANCE, "An answer with less confidence is unknown. `add` and `fit` record it."
    )

    index: bool | None = setting(
        "photos", SWITCH, "Keep each photo's path and features in photos.h5. Default: on."
    )

    device: str | None = setting("machine", DEVICE, "auto, cpu, cuda, cuda:N or mps.")
    batch_size: int | None = setting(
        "machine",
        whole(1),
        "Images per step. Default: 128 in training, 32 if pretrained, else by device.",
    )
    workers: int | None = setting(
        "machine", whole(0, 1024), "Threads that decode images. Default: the job's CPUs."
    )
    amp: bool | None = setting(
        "machine", SWITCH, "Run the network in 16 bits. Default: where the hardware has them."
    )
    int8: bool | None = setting(
        "machine", SWITCH, "Run the network in 8 bits on the CPU. Needs the onnx extra."
    )
    compile: bool | None = setting("machine", SWITCH, "Compile the network with torch.compile.")
    shard: str | None = setting("machine", SHARD, "Extract only the I-th of N shares, I from 0.")

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            rule: Rule = FIELDS[name]["rule"]
            value = rule.tidy(value)
            object.__setattr__(self, name, value)
            if type(value) is not rule.kind or not rule.holds(value):
                raise UsageError(f"{flag(name)} must be {rule.expected}, not {value!r}")

    @classmethod
    def recorded(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings in a file's header, less any that this version does not know."""
        return cls(**{name: value for name, value in values.items() if name in FIELDS})

    def given(self, *groups: str) -> dict[str, Any]:
        """Return the settings that have a value: all, or those with these groups or names."""
        values = vars(self)
        return {n: values[n] for n in names_in(*groups or GROUPS) if values[n] is not None}

    def only(self, *groups: str) -> Self:
        """Return a copy with only the settings that have these groups or names."""
        return type(self)(**self.given(*groups))

    def without(self, *groups: str) -> Self:
        """Return a copy without the settings that have these groups or names."""
        return replace(self, **dict.fromkeys(self.given(*groups)))

    def over(self, other: "Settings") -> Self:
        """Return these settings, with the gaps filled from `other`.

        One way to give the sizes of the tasks displaces the other.
        """
        if self.tasks:
            other = other.without(*_TASK_SIZES)
        elif self.given(*_TASK_SIZES):
            other = other.without("tasks")
        return type(self)(**(other.given() | self.given()))

    def check_task_sizes(self) -> None:
        """Refuse settings that give the sizes of the tasks in both ways."""
        if self.tasks and self.given(*_TASK_SIZES):
            raise UsageError(
                f"--tasks makes equal tasks, and {self.only(*_TASK_SIZES).as_flags()} others",
                "give one or the other",
            )

    def as_flags(self) -> str:
        """Return the settings as a shell would take them."""
        words = []
        for name, value in self.given().items():
            if isinstance(value, bool):
                words += [flag(name if value else f"no_{name}")]
            else:
                words += [flag(name), show(value)]
        return shlex.join(words)

    @property
    def trains(self) -> bool | None:
        """Whether the settings ask for training or against it; none if they say nothing of it."""
        if self.epochs == 0 or self.given("training") == {"adapt": False}:
            return False
        return bool(self.given("training")) or None

    @property
    def seed_or_default(self) -> int:
        return DEFAULT_SEED if self.seed is None else self.seed


FIELDS: dict[str, Mapping[str, Any]] = {each.name: each.metadata for each in fields(Settings)}
GROUPS = tuple(dict.fromkeys(meta["group"] for meta in FIELDS.values()))


@cache
def names_in(*groups: str) -> tuple[str, ...]:
    """Return the names of the settings that have these groups or names."""
    return tuple(name for name, meta in FIELDS.items() if name in groups or meta["group"] in groups)


def differences(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Describe each wanted setting that the record disagrees with."""
    recorded = {**NEUTRAL, **recorded}
    return [
        f"{flag(name)} was {show(recorded.get(name))}, now {show(value)}"
        for name, value in wanted.items()
        if value != recorded.get(name)
        and name not in _NO_EFFECT_ON_OUTPUT
        and (value or name in recorded)
    ]


def spelling_hint(
    unknown: str, names: Iterable[str], otherwise: str = "docs/cli.md lists the settings"
) -> str:
    """Return the remedy for a setting whose name is none of these."""
    close = difflib.get_close_matches(unknown, list(names), n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise
