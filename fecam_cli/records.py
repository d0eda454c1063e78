"""The values that stages hand to each other inside the headers of their files."""

import hashlib
import json
import math
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from fecam_cli.errors import counted

TRAINED = "trained"  # the backbone name of a network made by `train-base`
ONNX = "onnx"  # and of one in an ONNX file
HUGGING_FACE = "hf:"  # what the name of a transformers model starts with
PAPER_VIT = "vit_base_patch16_224.augreg_in21k"
PAPER_VIT_ALIAS = "vit_b16_in21k"  # the same weights
GOOGLE_VIT = "google/vit-base-patch16-224-in21k"  # the same architecture, with other weights
INT8 = "int8"  # the precision of a quantized network
TOKEN, MEAN = "token", "mean"  # the values of `--pooling`
STEM_POOLS = {"small": "none", "small-pool": "max"}  # the `--stem-pool` of each small stem
# How far two probes of one network may lie apart, relative to their length. Float32 differs by
# about 1e-6 between CPUs and runtimes. In 8 or 16 bits, each CPU's kernels round in their own way.
PROBE_TOLERANCE, ROUGH_PROBE_TOLERANCE = 1e-3, 0.25


def digest(*values: object) -> str:
    """Return a short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def probes_agree(
    first: Sequence[float] | None, second: Sequence[float] | None, rough: bool = False
) -> bool:
    """Return whether two probes may be of one network. A missing probe contradicts none."""
    if first is None or second is None:
        return True
    tolerance = ROUGH_PROBE_TOLERANCE if rough else PROBE_TOLERANCE
    length = max(math.hypot(*first), math.hypot(*second))
    return len(first) == len(second) and math.dist(first, second) <= tolerance * length


def name_digest(name: str) -> str:
    """Return the digest by which a run recognizes a class whose name it must not keep."""
    return digest("forgotten", name)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How an image becomes the network's input."""

    size: int  # side of the centre crop, which is the input
    resize: int  # the shorter side before that crop
    squash: bool = False  # resize both sides to `resize`, whatever the aspect ratio
    whole_up_to: int = 0  # square images up to this side are resized to `size`, uncropped
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)  # of pixels in [0, 1]
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    pad: bool | None = None  # resize the longer side instead, and fill the rest with the mean
    bgr: bool | None = None  # the network takes the channels in reverse
    levels: str | None = None  # which levels of a deep image are black and white
    draft: bool | None = None  # a large JPEG is decoded at a smaller scale


@dataclass(frozen=True, kw_only=True)
class Task:
    """One step of incremental learning."""

    classes: list[str]
    domain: str | None = None  # only this domain's samples
    shots: dict[str, list[str]] = field(default_factory=dict)  # only these sample ids, by class

    def without(self, gone: Container[str]) -> Self:
        """Return a copy without these classes and their shots."""
        classes = [name for name in self.classes if name not in gone]
        shots = {name: ids for name, ids in self.shots.items() if name not in gone}
        return replace(self, classes=classes, shots=shots)

    def hiding(self, gone: Container[str]) -> Self:
        """Return a copy that has the `name_digest` of each of these classes, and none of its shots.

        A network that was trained on a forgotten class still has to be known as such.
        """
        classes = [name_digest(name) if name in gone else name for name in self.classes]
        return replace(self.without(gone), classes=classes)


@dataclass(frozen=True, kw_only=True)
class Network:
    """The frozen network that features came from: enough to load it again and to recognize it."""

    name: str  # an exact name, never an alias
    file: str | None = None  # local weights
    weights: str  # digest of that file, or else of the parameters
    preprocessing: Preprocessing
    key: str | None = None  # which of the file's networks or outputs, if the user chose
    stem: str | None = None  # of a ResNet from a file, if it is not the standard one
    pooling: str | None = None  # "mean", where the mean of the tokens replaces a class token
    layers: list[int] | None = None  # those that are joined, unless the last is alone
    precision: str = "float32"
    stands_in_for: str | None = None  # the weights that were asked for and could not be had
    trained_on: Task | None = None
    training: dict[str, Any] = field(default_factory=dict)  # the settings of `train-base`
    adapted: bool | None = None  # after `--adapt`, whether the adapters were kept
    architecture: str | None = None  # what decides the function, besides the tensors
    tensors: str | None = None  # digest of the parameters and normalization statistics, as loaded
    files: str | None = None  # digest of all the local files that it loads from
    revision: str | None = None  # the hub's commit
    parameters: int | None = None  # how many it has
    probe: list[float] | None = None  # its features of the probe image, in float32: see probe.py

    @property
    def _variant(self) -> list[object]:
        """The choices among the networks that the same weights can make; empty if none is made."""
        variant: list[object] = [self.key, self.stem, self.pooling]
        if self.layers:
            return [*variant, self.layers]
        return variant if any(variant) else []

    @property
    def _pixel_steps(self) -> dict[str, Any]:
        """The preprocessing, but for `draft`, which only rounds differently."""
        steps = asdict(replace(self.preprocessing, draft=None))
        return {name: value for name, value in steps.items() if value is not None}

    @property
    def definition(self) -> list[object]:
        """The values from which the digests of a store, a graph and an adapter are made.

        They are the same on every machine, and `completed_by` does not change them. They differ
        between copies of one network, so `is_same_as` is the way to compare networks.
        """
        origin: object = self.weights
        if self.architecture:
            origin = [self.architecture, self.tensors, self.files]
        precision = [INT8] if self.is_int8 else []
        return [origin, self._pixel_steps, *self._variant, *precision]

    @property
    def is_int8(self) -> bool:
        return self.precision == INT8

    @property
    def has_unknown_training_data(self) -> bool:
        """Whether the weights are a user's file, which does not say what it was trained on."""
        return bool(self.file and not self.trained_on)

    def is_same_as(self, other: "Network | None") -> bool:
        """Return whether both give an image the same features, so that a classifier may mix them.

        Names, places and file formats do not count, nor does the step from 32 to 16 bits.
        """
        if other is None or self.is_int8 != other.is_int8:
            return False
        if self._pixel_steps != other._pixel_steps or self.layers != other.layers:
            return False
        # A user's ONNX file may compute in few bits.
        if not probes_agree(self.probe, other.probe, rough=self.name == ONNX):
            return False
        if self.tensors and other.tensors:
            return self.tensors == other.tensors
        own, theirs = ((n.weights, n._variant, n._family) for n in (self, other))
        return own == theirs

    @property
    def _family(self) -> str:
        """As much of the architecture as the name tells."""
        return HUGGING_FACE if self.name.startswith(HUGGING_FACE) else self.name.partition(".")[0]

    def completed_by(self, loaded: "Network") -> Self:
        """Return a copy that takes what it lacks from the same network, as it was just loaded."""
        if self.architecture:
            return self
        return replace(
            self,
            name=loaded.name if loaded.name.startswith(HUGGING_FACE) else self.name,  # absolute
            tensors=self.tensors or loaded.tensors,
            files=self.files or loaded.files,
            revision=self.revision or loaded.revision,
            probe=self.probe or loaded.probe,
        )

    def in_precision(self, int8: bool) -> Self:
        """Return the same network in int8, or in float32."""
        return replace(self, precision=INT8 if int8 else "float32")

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that load this very network from its name and file."""
        return {
            "img_size": self.preprocessing.size,
            "checkpoint_key": self.key,
            "stem_pool": STEM_POOLS.get(self.stem or ""),
            "layers": self.layers,
        }

    def describe(self) -> str:
        """Return the network in a few words, for messages and reports."""
        layers = f" (layers {','.join(map(str, self.layers))})" if self.layers else ""
        precision = " in int8" if self.is_int8 else ""
        return self._describe_weights() + layers + precision

    def _describe_weights(self) -> str:
        if self.trained_on:
            classes = counted(len(self.trained_on.classes), "class")
            if self.adapted is not None:
                outcome = f"adapted on {classes}" if self.adapted else "left frozen"
                name = GOOGLE_VIT if self.stands_in_for else self.training["backbone"]
                return f"{name} {outcome}"
            epochs = counted(self.training["epochs"], "epoch")
            return f"{self.training['backbone']} trained on {classes} for {epochs}"
        if self.stands_in_for:
            return f"{self.name} (in place of {self.stands_in_for})"
        key = f" ({self.key})" if self.key else ""
        return f"{self.name} from {self.file}{key}" if self.file else self.name


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where a set of features came from."""

    dataset: str  # a known data set's name, or the name of the folder or file
    samples: str = ""  # digest of the sample list; for imported features, of their values too
    sizes: dict[str, int] = field(default_factory=dict)  # samples in each split
    network: Network | None = None  # none for imported features
    width: int
    non_negative: bool
    label_type: str = "str"  # what the class names were: str, int, float or bool
    file: str | None = None  # that imported features came from
    other_files: list[str] = field(default_factory=list)  # if there were several

    @property
    def identity(self) -> str:
        """The digest of all the features of this source."""
        network = self.network
        if network is None:
            return self.samples
        draft = ["draft"] if network.preprocessing.draft else []
        return digest(self.samples, *network.definition, network.precision, *draft)

    def hiding(self, gone: Container[str]) -> Self:
        """Return a copy whose network no longer names these classes among those it trained on."""
        if self.network is None or self.network.trained_on is None:
            return self
        trained_on = self.network.trained_on.hiding(gone)
        return replace(self, network=replace(self.network, trained_on=trained_on))

    @property
    def is_imported(self) -> bool:
        """Whether the features came from a file, through `import`."""
        return bool(self.sizes) and self.network is None

    def describe(self) -> str:
        return f"{self.dataset}, {self.network.describe() if self.network else 'imported'}"
