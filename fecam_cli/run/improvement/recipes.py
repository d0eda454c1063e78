"""The networks that `improve` may try: the run's own, and the changes that are worth making."""

from dataclasses import dataclass, replace
from pathlib import Path

from fecam_cli.features.choice import find_base
from fecam_cli.features.loading import find_weights, require_network
from fecam_cli.records import ONNX, TRAINED, digest
from fecam_cli.run.context import Context
from fecam_cli.run.networks import places
from fecam_cli.run.photo_defaults import LARGER_NETWORK, LAYERS, SMALL_NETWORK, default_size
from fecam_cli.settings import Settings

LARGER_INPUT, LARGEST_INPUT = 1.5, 336  # the factor on the side of the input, and its limit
LARGER_NETWORK_COST = 3.6  # times that of the small one
_OF_THE_PHOTOS = ("levels", "draft", "resize")  # these settings hold for any network


@dataclass(frozen=True)
class Recipe:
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
    def frozen(self) -> "Recipe":
        return Recipe(self.settings)

    def changed(self, **settings: object) -> "Recipe":
        return replace(self, settings=replace(self.settings, **settings))  # type: ignore[arg-type]

    def describe(self) -> str:
        """Return the network in a few words, such as "resnet18, 224 pixels, adapted"."""
        name = self.settings.backbone or Path(str(self.settings.checkpoint)).name
        layers = {"last": "last layer", "auto": "three layers"}.get(str(self.settings.layers))
        parts = [name, f"{self.size} pixels", layers or f"layers {self.settings.layers}"]
        return ", ".join([*parts, "adapted"] if self.adapters else parts)


def present_recipe(context: Context) -> Recipe:
    """Return the recipe of the network that the run's classifier has."""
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
    return Recipe(own, adapters)


@dataclass(frozen=True)
class Ideas:
    """The changes to a recipe that are worth a trial. Each returns the recipe itself if none is."""

    pinned: Settings  # what the flags and fecam.toml ask for, and no idea may change
    photo_side: float  # the usual shorter side of the photos

    def _sized(self, recipe: Recipe, size: int) -> Recipe:
        is_fixed = self.pinned.img_size or recipe.settings.resize
        return recipe if is_fixed else recipe.changed(img_size=size)

    def _other_network(self, recipe: Recipe, name: str) -> Recipe:
        own = Settings(backbone=name, img_size=recipe.size, layers=self.pinned.layers or LAYERS)
        other = Recipe(own.over(recipe.settings.only(*_OF_THE_PHOTOS)))
        return self._sized(other, default_size(self.photo_side))

    def as_asked(self, recipe: Recipe, is_other_network: bool) -> Recipe:
        """Return the recipe with whatever the flags and fecam.toml name."""
        if is_other_network:
            recipe = self._other_network(recipe, str(self.pinned.backbone))
            recipe = recipe.changed(checkpoint=self.pinned.checkpoint)
        if self.pinned.adapt is False:
            recipe = recipe.frozen
        return recipe.changed(**self.pinned.given("img_size", "layers"))

    def default_network(self, recipe: Recipe) -> Recipe:
        is_as_good = recipe.settings.backbone in (SMALL_NETWORK, LARGER_NETWORK)
        if is_as_good or self.pinned.given("backbone", "checkpoint"):
            return recipe
        return self._other_network(recipe, SMALL_NETWORK)

    def default_input(self, recipe: Recipe) -> Recipe:
        return self._sized(recipe, max(recipe.size, default_size(self.photo_side)))

    def more_layers(self, recipe: Recipe) -> Recipe:
        if self.pinned.layers or recipe.settings.layers != "last":
            return recipe
        return recipe.changed(layers=LAYERS)

    def last_layer(self, recipe: Recipe) -> Recipe:
        return recipe if self.pinned.layers else recipe.changed(layers="last")

    def larger_input(self, recipe: Recipe) -> Recipe:
        size = min(round(LARGER_INPUT * recipe.size), LARGEST_INPUT)
        has_the_detail = recipe.size < self.photo_side and recipe.size < size
        return self._sized(recipe, size) if has_the_detail else recipe

    def larger_network(self, recipe: Recipe) -> Recipe:
        if self.pinned.given("backbone", "checkpoint"):
            return recipe
        return self._other_network(recipe, LARGER_NETWORK)


def relative_cost(recipe: Recipe, known: Recipe) -> float | None:
    """Return about how many times as long a network takes as a `known` one, if that can be told."""
    pair = (known.settings.backbone, recipe.settings.backbone)
    if pair != (SMALL_NETWORK, LARGER_NETWORK) and pair[0] != pair[1]:
        return None
    return (1 if pair[0] == pair[1] else LARGER_NETWORK_COST) * (recipe.size / known.size) ** 2
