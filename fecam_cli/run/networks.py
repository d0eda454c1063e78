"""The run's network: which one the settings choose, and keeping it loaded between calls."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fecam_cli.errors import MissingInputError, UsageError
from fecam_cli.features.choice import Choice, choose_backbone
from fecam_cli.features.embedding import Encodes
from fecam_cli.features.encoders import exact_encoder, fastest_encoder, new_encoder, with_precision
from fecam_cli.features.loading import Places, network_differences, require_network
from fecam_cli.records import Network
from fecam_cli.run.context import Context
from fecam_cli.settings import Settings
from fecam_cli.store.stats import StatsHeader

_HOW_IT_RUNS = ("checkpoint", "device", "amp", "compile", "batch_size")


def places(context: Context) -> Places:
    """Return where the local weights of a recorded network may lie now."""
    checkpoint = context.asked.checkpoint
    return Places(
        run_dir=context.directory.root,
        checkpoint=Path(checkpoint) if checkpoint else None,
        insist=bool(context.flags.checkpoint),
    )


def reading_settings(context: Context, header: StatsHeader | None) -> Settings:
    """Return the settings for reading images: those asked for, with the classifier's `levels`."""
    if header is None or header.source.network is None:
        return context.asked
    return replace(context.asked, levels=header.source.network.preprocessing.levels)


def chosen_backbone(context: Context) -> Choice:
    """Return the backbone that the settings of `extract` name."""
    files, trained_file = context.files, context.directory.backbone
    network = files.last_extraction.source.network if files.last_extraction else None
    if network and network.trained_on and not (trained_file.exists() or files.training):
        # The run has no backbone of its own, so "trained" is that of the run that made the store.
        others_file = Path(str(network.file))
        if others_file.exists() or files.shares_store:
            trained_file = others_file
    return choose_backbone(context.config.extraction.values, trained_file).following(network)


def check_weights_exist(context: Context, choice: Choice) -> None:
    """Raise an error if the chosen backbone needs a local file that is not there."""
    if choice.file is None or choice.file.is_file():
        return
    if choice.file != context.directory.backbone:
        raise UsageError(f"there is no weights file {choice.file}", "check the path")
    if context.files.training:
        raise MissingInputError("the backbone's training is unfinished", stage="train-base")
    raise MissingInputError(f"{choice.file} is missing", stage="train-base")


def network_changes(
    recorded: Mapping[str, Any], network: Network, asked: Settings, choice: Choice
) -> list[str]:
    """Return, in words, the settings in which `asked` and `choice` differ from a recorded network.

    `recorded` has the settings that the network was loaded with.
    """
    other_name = None if choice.name == network.name else choice.name
    return network_differences(recorded, network, asked, other_name)


@dataclass(frozen=True)
class _Loaded:
    network: Network  # as it was asked for
    settings: Settings
    is_exact: bool
    encoder: Encodes
    first_for: object = None  # the choice and the settings, if it was to begin a classifier

    def serves(self, network: Network, settings: Settings, exact: bool) -> bool:
        mine = self.network
        same_rounding = mine.precision == network.precision
        same_pixels = mine.preprocessing == network.preprocessing
        same = mine.is_same_as(network) and same_rounding and same_pixels
        return same and self.settings == settings and (self.is_exact or not exact)


class LoadedEncoders:
    """The encoders that a `Run` has loaded. Several threads may ask for one at once."""

    def __init__(self) -> None:
        self._loaded: list[_Loaded] = []
        self._lock = threading.Lock()

    def exact(self, context: Context, network: Network | None) -> Encodes:
        """Return the encoder that gives the features that a classifier has learned from."""
        return self._get(context, require_network(network), True, exact_encoder)

    def fastest(self, context: Context, network: Network | None) -> Encodes:
        """Return an encoder for answers: one that is loaded already, or the quickest to load."""
        asked = with_precision(network, context.asked)
        if asked.precision == "float32" and asked.tensors:  # one encoder is then both
            return self.exact(context, asked)
        return self._get(context, asked, False, fastest_encoder)

    def first(self, context: Context) -> Encodes:
        """Return the encoder that the settings name, for a classifier that has no class yet."""
        choice = chosen_backbone(context)
        check_weights_exist(context, choice)
        # In float32, a photo's features are the same on any machine, and in an export.
        settings = context.config.extraction.values.over(Settings(amp=False))
        wanted = choice.name, choice.files, settings.only("network", "int8", *_HOW_IT_RUNS)
        with self._lock:
            if not any(each.first_for == wanted for each in self._loaded):
                from fecam_cli.features.backbones import load_backbone  # torch is slow to import

                encoder = new_encoder(load_backbone(choice, settings), settings)
                how = context.asked.only(*_HOW_IT_RUNS)
                self._loaded = [_Loaded(encoder.network, how, True, encoder, wanted)]
            return next(each.encoder for each in self._loaded if each.first_for == wanted)

    def _get(
        self,
        context: Context,
        network: Network,
        exact: bool,
        load: Callable[[Network, Places, Settings], Encodes],
    ) -> Encodes:
        settings = context.asked.only(*_HOW_IT_RUNS)
        with self._lock:
            for loaded in self._loaded:
                if loaded.serves(network, settings, exact):
                    return loaded.encoder
            self._loaded = [each for each in self._loaded if each.is_exact != exact]
            encoder = load(network, places(context), context.asked)
            self._loaded.append(_Loaded(network, settings, exact, encoder))
            return encoder
