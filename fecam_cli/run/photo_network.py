"""The network of a run that is taught from photos, and the header that records it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fecam_cli.data.levels import check_levels
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError
from fecam_cli.features.embedding import Encodes
from fecam_cli.features.loading import require_network, stem_setting
from fecam_cli.records import Source
from fecam_cli.run.context import Context
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.networks import (
    LoadedEncoders,
    chosen_backbone,
    network_changes,
)
from fecam_cli.run.photo_defaults import (
    DEFAULT_METHOD,
    with_photo_defaults,
)
from fecam_cli.run.protocol import choose_formula
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features
from fecam_cli.store.stats import StatsHeader


def encoder_to_learn_with(context: Context, encoders: LoadedEncoders) -> Encodes:
    """Return the encoder of the run's classifier, or with no class yet the one to begin it with.

    It refuses settings that name another network than the classifier's.
    """
    if context.files.has_stats_file:
        header = context.files.require_header()
        _check_network_fits(context, header)
        _check_formula_fits(context, header)
        return encoders.exact(context, header.source.network)
    check_formula_early(context)
    return encoders.first(context)


def heap_embedder(context: Context, encoders: LoadedEncoders, photos: Samples) -> Embedder:
    """Return the embedder for photos with no labels, on the network that `add` would learn with."""
    if context.files.has_stats_file:
        header = context.files.require_header()
        _check_network_fits(context, header)
        return Embedder.of(
            context, encoders.exact(context, header.source.network), fills_cache=True
        )
    check_photo_levels(context, photos.images_of())
    with with_photo_defaults(context, photos) as first:
        return Embedder.of(first, encoders.first(first), fills_cache=True)


def check_photo_levels(context: Context, images: Sequence[Any]) -> None:
    """Ask for `--levels` if the run's network, or the one to be, would see these images as flat."""
    header, checkpoint = context.files.stats, context.files.backbone
    if header and header.source.network:
        recorded = header.source.network.preprocessing.levels
        check_levels(images, recorded or context.asked.levels, can_choose=False)
    else:
        recorded = checkpoint.preprocessing.levels if checkpoint else None
        check_levels(images, context.config.extraction.values.levels or recorded)


def check_formula_early(context: Context) -> None:
    """Refuse wrong settings of a new classifier, before minutes of training or downloading."""
    choose_formula(context.config, old=None, non_negative=True, default_method=DEFAULT_METHOD)


def _check_network_fits(context: Context, old: StatsHeader) -> None:
    """Refuse settings that name another network than the run's."""
    asked, choice = context.asked, chosen_backbone(context)
    network = require_network(old.source.network)
    is_same = not choice.has_other_weights(network) if choice.file else choice.name == network.name
    if is_same or not asked.backbone:
        choice = replace(choice, name=network.name)
    if changes := network_changes(old.settings, network, asked, choice):
        raise FecamError(
            f"this classifier was made with another network ({'; '.join(changes)}), and one "
            "classifier cannot use two",
            "leave those settings out, or choose another --run-dir",
        )


def _check_formula_fits(context: Context, old: StatsHeader) -> None:
    """Refuse settings that name another classifier than the run's, unless it may be changed."""
    chosen = choose_formula(context.config, old, old.source.non_negative)
    cause = f"this classifier was made with other settings ({'; '.join(chosen.changes)})"
    if not chosen.formula.can_use(old.space):
        raise FecamError(cause, "leave them out, or add all images anew in another --run-dir")
    if chosen.changes and not context.force:
        raise FecamError(cause, "add --force to change them, or choose another --run-dir")


def header_to_write(context: Context, encoder: Encodes, features: Features) -> StatsHeader:
    """Return the run's header with any change of method, or that of a classifier with no class."""
    old, network = context.files.stats, encoder.network
    if old:
        proven = require_network(old.source.network).completed_by(network)
        old = replace(old, source=replace(old.source, network=proven))
        chosen = choose_formula(context.config, old, old.source.non_negative)
        return _with_choices(chosen.applied_to(old), context)
    non_negative = bool(features.min() >= 0)
    chosen = choose_formula(context.config, None, non_negative, DEFAULT_METHOD)
    name = chosen_backbone(context).name or network.name
    settings = Settings(backbone=name, img_size=network.preprocessing.size)
    settings = settings.over(stem_setting(network))
    header = StatsHeader(
        settings=settings.over(context.config.extraction.values.only("network", "int8")).given(),
        formula=chosen.formula,
        space=chosen.space,
        source=Source(
            dataset="photos", network=network, width=encoder.feature_dim, non_negative=non_negative
        ),
        unrecorded=False,
    )
    return _with_choices(chosen.applied_to(header), context)


def _with_choices(header: StatsHeader, context: Context) -> StatsHeader:
    """Return the header with any `--index` and `--min-confidence` that it is to record."""
    index = context.asked.index
    header = header.with_min_confidence(context.flags.min_confidence)
    return header if index is None else replace(header, keeps_index=index)
