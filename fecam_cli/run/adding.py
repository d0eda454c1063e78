"""`add`: teaching the classifier from photos, with no test split and no earlier image."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fecam_cli import machine
from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.classifier.incremental import Fingerprints, IncrementalClassifier
from fecam_cli.command_settings import NOT_ADAPTING, NOTHING_TO_TRAIN, TOO_LATE_TO_ADAPT
from fecam_cli.data.containers import fetched
from fecam_cli.data.images import open_image
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.evaluation.cross_validation import HeldOutAnswers, cross_validate
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.encoders import new_encoder
from fecam_cli.features.loading import require_network, stem_setting
from fecam_cli.records import Network, Preprocessing, Source
from fecam_cli.run.changes import Added, Change, Suspect
from fecam_cli.run.class_names import class_to_teach, warn_of_lookalikes
from fecam_cli.run.context import Context
from fecam_cli.run.images import (
    paths_among,
    refuse_idle_columns,
    samples_by_folder,
    samples_of_class,
)
from fecam_cli.run.networks import (
    LoadedEncoders,
    check_weights_exist,
    chosen_backbone,
    network_changes,
    reading_settings,
)
from fecam_cli.run.pipeline import locked_for_training
from fecam_cli.run.protocol import choose_formula, warn_of_class_sizes
from fecam_cli.run.stages.train_base import adapt_on_photos
from fecam_cli.run.writer import Undoable, Writer
from fecam_cli.settings import Settings, differences
from fecam_cli.store.features import Features
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

DEFAULT_METHOD = "fecam-pooled"
MOST_TWINS_COMPARED = 50  # each pair is decoded again

FeaturesByClass = Mapping[str, tuple[Features, Fingerprints]]


class _Tally:
    """Counts each class's photos as they are read, and tells new ones from repeated ones."""

    def __init__(self, classifier: IncrementalClassifier | None, samples: Samples) -> None:
        self.fingerprints: dict[str, set[int]] = defaultdict(set)
        self.total, self.repeated = Counter[str](), Counter[str]()
        self.twins: list[tuple[int, int]] = []  # each repeated row, after the row that it repeats
        self._samples, self._first_rows = samples, dict[tuple[str, int], int]()
        for (_, name), summary in classifier.summaries.items() if classifier else ():
            self.fingerprints[name].update(summary.fingerprints.tolist())
            self.total[name] += len(summary.fingerprints)

    def count(self, row: int, fingerprint: int) -> bool:
        """Count one row of the samples, and return whether its class lacks that photo."""
        name = self._samples.class_names[self._samples.labels[row]]
        first_row = self._first_rows.setdefault((name, fingerprint), row)
        if first_row != row:
            self.twins.append((first_row, row))
        if fingerprint in self.fingerprints[name]:
            self.repeated[name] += 1
            return False
        self.fingerprints[name].add(fingerprint)
        self.total[name] += 1
        return True


def add(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any], label: str | None
) -> Change:
    """Learn these images. Under torchrun, all processes adapt, and the first does the rest."""
    samples = _gather(context, images, label)
    has_adapted = _adapt_if_asked(context, samples)
    if machine.rank() > 0:
        return Change(description=None, classes=[])
    with context.locked() as context:
        files, old = context.files, None
        if files.has_stats_file:
            old, header = files.require_stats().classifier, files.require_header()
            _check_settings_fit(context, header)
            encoder = encoders.exact(context, header.source.network)
        else:
            encoder = _first_encoder(context)
            encoders.keep(context, encoder)

        tally = _Tally(old, samples)
        new, features = embed_samples(samples, encoder, context.asked, tally.count)
        fingerprints = np.asarray(new.fingerprints)
        by_class = {name: (features[r], fingerprints[r]) for name, r in new.by_class.items()}
        header = _header(context, encoder, features)
        before = (old or header.empty_classifier()).with_formula(header.formula)
        reviews = _review(before, by_class)
        inexact = _merged_approximately(before, by_class)
        change = learn_and_save(context, header, by_class, with_new_backbone=has_adapted)

    _warn_of_unseen_differences(samples, tally.twins, encoder.network.preprocessing)
    warn_of_lookalikes(tally.fingerprints, by_class)
    if inexact:
        log.info(
            "With --rank, a class keeps only the main ways in which its photos differ. So the new "
            "photos of %s are merged approximately",
            some(inexact),
        )
    if unread := [name for name in samples.class_names if not tally.total[name]]:
        log.warning("not added, as none of their images can be read: %s", some(unread))
    warn_of_class_sizes(header.formula, tally.total, header.source.width)
    added = [_report(name, new, tally, reviews.get(name)) for name in samples.class_names]
    return replace(change, added=added)


def _gather(context: Context, images: Sequence[Any], label: str | None) -> Samples:
    """Return the images as samples: of one class with a `label`, else by their folders or lists."""
    refuse_idle_columns(context.own_flags, paths_among(images))
    if label is None:
        return samples_by_folder(images, context.asked)
    stats = context.files.stats
    name = class_to_teach(label, stats.class_names if stats else [])
    return samples_of_class(images, name, reading_settings(context, stats))


def _adapt_if_asked(context: Context, samples: Samples) -> bool:
    """Adapt the network if that is asked of a run with no class yet, and return True if so.

    It also refuses flags for training that this call would ignore.
    """
    files = context.files
    if files.has_stats_file:
        _check_training_flags(context, require_network(files.require_header().source.network))
        return False
    if not context.asked.adapt:
        NOT_ADAPTING.refuse(context.own_flags)
        return False
    if files.has_store_files:
        raise UsageError(
            "the run has the features of a data set",
            "adapt on that with `fecam run --adapt`, or choose another --run-dir",
        )
    _check_formula_early(context)
    context.close()
    # The training is kept even if the adding fails, so it has a writer of its own.
    with locked_for_training(context.reopened(writer=Writer(context.directory))) as training:
        adapt_on_photos(training, samples)
    return True


def _check_formula_early(context: Context) -> None:
    """Refuse wrong settings of a new classifier, before minutes of training or downloading."""
    choose_formula(context.config, old=None, non_negative=True, default_method=DEFAULT_METHOD)


def _check_training_flags(context: Context, network: Network) -> None:
    """Let a later `add` repeat the first one's training flags, and refuse any others."""
    if network.adapted is None:
        TOO_LATE_TO_ADAPT.refuse(context.own_flags)
        NOTHING_TO_TRAIN.refuse(context.own_flags)
    elif changes := differences(network.training, context.flags.given("training", "seed")):
        raise FecamError(
            f"the run's network is adapted already ({'; '.join(changes)})",
            "leave those settings out, or choose another --run-dir",
        )
    elif context.own_flags.adapt and not network.adapted:
        log.warning(
            "the network stays frozen, as only a run's first `add` adapts it: "
            "to adapt it on more photos, add them all in another --run-dir"
        )


def _check_settings_fit(context: Context, old: StatsHeader) -> None:
    """Refuse settings that name another network or another classifier than the run's."""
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
    chosen = choose_formula(context.config, old, old.source.non_negative)
    cause = f"this classifier was made with other settings ({'; '.join(chosen.changes)})"
    if not chosen.formula.can_use(old.space):
        raise FecamError(cause, "leave them out, or add all images anew in another --run-dir")
    if chosen.changes and not context.force:
        raise FecamError(cause, "add --force to change them, or choose another --run-dir")


def _first_encoder(context: Context) -> Encodes:
    """Load the network that the settings name, for a classifier that has no class yet."""
    _check_formula_early(context)
    choice = chosen_backbone(context)
    check_weights_exist(context, choice)

    from fecam_cli.features.backbones import load_backbone  # torch takes seconds to import

    # In float32, a photo's features are the same on any machine, and in an export.
    settings = context.config.extraction.values.over(Settings(amp=False))
    return new_encoder(load_backbone(choice, settings), settings)


def _header(context: Context, encoder: Encodes, features: Features) -> StatsHeader:
    """Return the run's header with any change of method, or that of a classifier with no class."""
    old, network = context.files.stats, encoder.network
    if old:
        proven = require_network(old.source.network).completed_by(network)
        old = replace(old, source=replace(old.source, network=proven))
        return choose_formula(context.config, old, old.source.non_negative).applied_to(old)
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
    return chosen.applied_to(header)


def learn_and_save(
    context: Context,
    header: StatsHeader,
    by_class: FeaturesByClass,
    with_new_backbone: bool = False,
) -> Change:
    """Write the classifier after it has learned these features, as a step for `undo`.

    `header` may bring another formula. `with_new_backbone`, `undo` also removes the run's backbone.
    """
    files = context.files
    old = files.stats_file.classifier if files.stats_file else header.empty_classifier()
    gained = {name: len(features) for name, (features, _) in by_class.items()}
    if gained:
        description = f"the adding of {counted(sum(gained.values()), 'image')} to {some(gained)}"
    elif header.formula != old.formula:
        description = "the change of the classifier's settings"
    else:
        return Change(description=None, classes=old.names)
    classifier = old.with_formula(header.formula).add_features(by_class)
    backend = fitting_backend(context.asked.device, 0, len(by_class), header.source.width)
    most_models_hold = 2 * len(classifier.models) > len(classifier.names)
    new_files = [context.directory.backbone] if with_new_backbone else []
    with context.writer.changing(files, Undoable(description, also_removes=new_files)):
        context.writer.write_classifier(
            files, header.with_added(by_class), classifier, backend, only_grew=most_models_hold
        )
    log.debug(
        "The classifier's method is %s (%s)", header.formula.method, header.formula.describe()
    )
    return Change(description=description, classes=classifier.names, gained=gained)


def _merged_approximately(before: IncrementalClassifier, by_class: FeaturesByClass) -> list[str]:
    """Return the known classes among these from which `--rank` has cut something."""
    return [name for name in by_class if name in before.appearances and before.is_truncated(name)]


def _review(before: IncrementalClassifier, by_class: FeaturesByClass) -> dict[str, HeldOutAnswers]:
    """Return how the new photos of each class are answered, each while it is held out."""
    try:
        return cross_validate(before, {name: features for name, (features, _) in by_class.items()})
    except DamagedFileError:
        raise
    except FecamError as error:  # such as settings under which a part of a class cannot be fitted
        log.info("Cannot estimate the accuracy, as with some photos held out, %s", error)
        return {}


def _whereabouts(samples: Samples, row: int) -> str:
    """Return the path of an image, or the name that it has in memory."""
    rows = slice(row, row + 1)
    (image,) = samples.images_of(rows)
    return samples.ids_of(rows)[0] if isinstance(image, np.ndarray) else str(image)


def _report(name: str, new: Samples, tally: _Tally, review: HeldOutAnswers | None) -> Added:
    """Return what became of one class's photos. `new` has those that were learned."""
    rows = new.by_class.get(name, np.empty(0, int))
    added = Added(name, len(rows), tally.repeated[name], tally.total[name])
    if review is None:
        return added
    answers, worst_first = review.answers, sorted(review.suspects, reverse=True)
    return replace(
        added,
        tested=answers.total(),
        accuracy=100 * answers[name] / answers.total(),
        confused_with={other: count for other, count in answers.most_common() if other != name},
        suspects=[Suspect(_whereabouts(new, rows[k]), answer) for _, k, answer in worst_first],
    )


def _warn_of_unseen_differences(
    samples: Samples, twins: Sequence[tuple[int, int]], how: Preprocessing
) -> None:
    """Warn of photos that counted as repeated though they differ, outside the network's view."""
    different = []
    for pair in twins[:MOST_TWINS_COMPARED]:
        sources = fetched(samples.images_of(np.array(pair)))
        first, second = (open_image(source, how.levels, side=how.resize) for source in sources)
        if (first.size, first.tobytes()) != (second.size, second.tobytes()):
            different.append(pair)
    if different:
        log.warning(
            "the network sees %s just as it sees '%s' or another photo before them, so they count "
            "as repeated. They differ, but it sees only the middle square of a photo, shrunk to "
            "%d pixels: crop them to what matters, or add all photos with --resize %s in "
            "another --run-dir, which shows it the whole of each",
            some([_whereabouts(samples, row) for _, row in different], 3),
            _whereabouts(samples, different[0][0]),
            how.size,
            f"{how.size}x{how.size}",
        )
