"""The networks that `improve` may try: the run's own, and the changes that are worth making."""

from dataclasses import dataclass, replace
from pathlib import Path

from fecam_cli.command_settings import READING_A_FILE
from fecam_cli.features.choice import find_base
from fecam_cli.features.loading import find_weights, require_network
from fecam_cli.records import ONNX, TRAINED, digest
from fecam_cli.run.context import Context
from fecam_cli.run.networks import places
from fecam_cli.run.photo_defaults import LARGER_NETWORK, LAYERS, SMALL_NETWORK, default_size
from fecam_cli.settings import Settings

LARGER_INPUT, LARGEST_INPUT = 1.5, 336  # the factor on the side of the input, and its limit
LARGER_NETWORK_COST = 3.6  # times that of the small one
SHORT_NAMES = {SMALL_NETWORK: "DINOv2-S", LARGER_NETWORK: "DINOv2-B"}
_OF_THE_PHOTOS = ("levels", "draft", "resize")  # these settings hold for any network


@dataclass(frozen=True)
class Candidate:
    """How to make a network: the settings of a pretrained one, and any adapters for it."""

    settings: Settings  # of the group "network", with `img_size` and `layers`
    adapters: Path | None = None

    @property
    def size(self) -> int:
        assert self.settings.img_size is not None
        return self.settings.img_size

    @property
    def key(self) -> str:
        """A digest by which the files of its trial are known."""
        return digest(self.settings.given(), self.adapters and self.adapters.name)

    @property
    def frozen(self) -> "Candidate":
        return Candidate(self.settings)

    def changed(self, **settings: object) -> "Candidate":
        return replace(self, settings=replace(self.settings, **settings))  # type: ignore[arg-type]

    def describe(self) -> str:
        """Return the network in a few words, such as "resnet18, 224 pixels, adapted"."""
        name = self.settings.backbone or Path(str(self.settings.checkpoint)).name
        name = SHORT_NAMES.get(name, name)
        layers = {"last": "last layer", "auto": "three layers"}.get(str(self.settings.layers))
        parts = [name, f"{self.size} pixels", layers or f"layers {self.settings.layers}"]
        return ", ".join([*parts, "adapted"] if self.adapters else parts)


def present_candidate(context: Context) -> Candidate:
    """Return the candidate of the network that the run's classifier has."""
    header = context.files.require_header()
    network, settings = require_network(header.source.network), Settings.recorded(header.settings)
    choice, adapters = find_weights(network, places(context)), None
    checkpoint = choice.checkpoint
    if choice.file and checkpoint and checkpoint.adapts:
        adapters = None if checkpoint.left_frozen else choice.file
        settings = Settings.recorded(checkpoint.settings).over(settings)
        choice = find_base(checkpoint.adapts, choice.file)
    name = settings.backbone  # as it was typed, which later commands may type again
    if choice.name in (TRAINED, ONNX):
        name = None
    elif choice.folder or name is None or name.endswith(str(choice.file and choice.file.name)):
        name = choice.name
    own = replace(
        settings.only("network"),
        backbone=name,
        checkpoint=str(choice.file) if choice.file else None,
        img_size=network.preprocessing.size,
        layers=Settings.recorded(header.settings).layers or "last",
        draft=bool(network.preprocessing.draft),
    )
    return Candidate(own, adapters)


@dataclass(frozen=True)
class Variations:
    """The changes to a candidate that are worth a trial. Each may return it unchanged."""

    pinned: Settings  # what the flags and fecam.toml ask for, and no variation may change
    photo_side: float  # the usual shorter side of the photos

    def _sized(self, candidate: Candidate, size: int) -> Candidate:
        is_fixed = self.pinned.img_size or candidate.settings.resize
        return candidate if is_fixed else candidate.changed(img_size=size)

    def _other_network(self, candidate: Candidate, name: str) -> Candidate:
        own = Settings(backbone=name, img_size=candidate.size, layers=self.pinned.layers or LAYERS)
        other = Candidate(own.over(candidate.settings.only(*_OF_THE_PHOTOS)))
        return self._sized(other, default_size(self.photo_side))

    def as_asked(self, candidate: Candidate, is_other_network: bool) -> Candidate:
        """Return the candidate with whatever the flags and fecam.toml name."""
        if is_other_network:
            candidate = self._other_network(candidate, str(self.pinned.backbone))
            candidate = candidate.changed(checkpoint=self.pinned.checkpoint)
        if self.pinned.adapt is False:
            candidate = candidate.frozen
        return candidate.changed(**self.pinned.given("img_size", "layers", *READING_A_FILE))

    def default_network(self, candidate: Candidate) -> Candidate:
        is_as_good = candidate.settings.backbone in (SMALL_NETWORK, LARGER_NETWORK)
        if is_as_good or self.pinned.given("backbone", "checkpoint"):
            return candidate
        return self._other_network(candidate, SMALL_NETWORK)

    def default_input(self, candidate: Candidate) -> Candidate:
        return self._sized(candidate, max(candidate.size, default_size(self.photo_side)))

    def more_layers(self, candidate: Candidate) -> Candidate:
        if self.pinned.layers or candidate.settings.layers != "last":
            return candidate
        return candidate.changed(layers=LAYERS)

    def last_layer(self, candidate: Candidate) -> Candidate:
        return candidate if self.pinned.layers else candidate.changed(layers="last")

    def larger_input(self, candidate: Candidate) -> Candidate:
        size = min(round(LARGER_INPUT * candidate.size), LARGEST_INPUT)
        has_the_detail = candidate.size < self.photo_side and candidate.size < size
        return self._sized(candidate, size) if has_the_detail else candidate

    def larger_network(self, candidate: Candidate) -> Candidate:
        if self.pinned.given("backbone", "checkpoint"):
            return candidate
        return self._other_network(candidate, LARGER_NETWORK)


def relative_cost(candidate: Candidate, known: Candidate) -> float | None:
    """Return about how many times as long a network takes as a `known` one, if that can be told."""
    pair = (known.settings.backbone, candidate.settings.backbone)
    if pair != (SMALL_NETWORK, LARGER_NETWORK) and pair[0] != pair[1]:
        return None
    return (1 if pair[0] == pair[1] else LARGER_NETWORK_COST) * (candidate.size / known.size) ** 2
