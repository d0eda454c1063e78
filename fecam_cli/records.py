"""The values that stages hand to each other inside the headers of their files."""

import hashlib
import json
from collections.abc import Container
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from fecam_cli.errors import counted

TRAINED = "trained"  # the backbone name of a network made by `train-base`
ONNX = "onnx"  # and of one in an ONNX file
PAPER_VIT = "vit_base_patch16_224.augreg_in21k"
PAPER_VIT_ALIAS = "vit_b16_in21k"  # the same, or a stand-in where those cannot be had
GOOGLE_VIT = "google/vit-base-patch16-224-in21k"  # that stand-in
INT8 = "int8"  # the precision of a quantized network
STEM_POOLS = {"small": "none", "small-pool": "max"}  # the `--stem-pool` of each small stem


def digest(*values: object) -> str:
    """A short identity for values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def hidden_name(name: str) -> str:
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
        classes = [name for name in self.classes if name not in gone]
        shots = {name: ids for name, ids in self.shots.items() if name not in gone}
        return replace(self, classes=classes, shots=shots)

    def hiding(self, gone: Container[str]) -> Self:
        """Return a copy that has the `hidden_name` of each of these classes, and none of its shots.

        A network that was trained on a forgotten class still has to be known as such.
        """
        classes = [hidden_name(name) if name in gone else name for name in self.classes]
        return replace(self.without(gone), classes=classes)


@dataclass(frozen=True, kw_only=True)
class Network:
    """The frozen network that features came from: enough to load it again and to recognize it."""

    name: str  # an exact name, never an alias
    file: str | None = None  # local weights
    weights: str  # their digest
    preprocessing: Preprocessing
    key: str | None = None  # which of the file's networks or outputs, if the user chose
    stem: str | None = None  # of a ResNet from a file, if it is not the standard one
    pooling: str | None = None  # "mean", for a model with no pooled output and no class token
    layers: list[int] | None = None  # those that are joined, unless the last is alone
    precision: str = "float32"
    stands_in_for: str | None = None  # the weights that were asked for and could not be had
    trained_on: Task | None = None
    training: dict[str, Any] = field(default_factory=dict)  # the settings of `train-base`
    adapted: bool | None = None  # after `--adapt`, whether the adapters were kept

    @property
    def _variant(self) -> list[object]:
        variant: list[object] = [self.key, self.stem, self.pooling]
        return [*variant, self.layers] if self.layers else variant if any(variant) else []

    @property
    def definition(self) -> list[object]:
        """All that decides an image's features, but for rounding in the decoder and the floats."""
        how = {
            k: v for k, v in asdict(self.preprocessing).items() if v is not None and k != "draft"
        }
        return [self.weights, how, *self._variant, *[INT8] * self.is_int8]

    @property
    def is_int8(self) -> bool:
        return self.precision == INT8

    @property
    def is_unknown(self) -> bool:
        """Whether the weights are a user's file, which does not say what it was trained on."""
        return bool(self.file and not self.trained_on)

    def matches(self, other: "Network | None") -> bool:
        """Whether the features of both may go into one classifier."""
        return other is not None and self.definition == other.definition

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
        layers = f" (layers {','.join(map(str, self.layers))})" if self.layers else ""
        return self._describe_weights() + layers + " in int8" * self.is_int8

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
        if (network := self.network) is None:
            return self.samples
        draft = ["draft"] * bool(network.preprocessing.draft)
        return digest(self.samples, *network.definition, network.precision, *draft)

    def hiding(self, gone: Container[str]) -> Self:
        """Return a copy whose network no longer names these classes among those it trained on."""
        if self.network is None or self.network.trained_on is None:
            return self
        trained_on = self.network.trained_on.hiding(gone)
        return replace(self, network=replace(self.network, trained_on=trained_on))

    def describe(self) -> str:
        return f"{self.dataset}, {self.network.describe() if self.network else 'imported'}"
