"""`add`: teaching the classifier from photos, with no test split and no earlier image."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from fecam_cli import machine
from fecam_cli.classifier.incremental import (
    NO_IMAGES,
    CounterExamples,
    Fingerprints,
    IncrementalClassifier,
)
from fecam_cli.command_settings import NOT_ADAPTING, NOTHING_TO_TRAIN, TOO_LATE_TO_ADAPT
from fecam_cli.data.containers import fetched
from fecam_cli.data.images import open_image
from fecam_cli.data.samples import Samples
from fecam_cli.data.sorted_folders import was_written_by_sort
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.features.loading import require_network
from fecam_cli.limits import FEWEST_TO_ADAPT_ON, check_counter_example_count
from fecam_cli.records import ONNX, TRAINED, Network, Preprocessing, digest
from fecam_cli.run.changes import Added, Change
from fecam_cli.run.class_names import class_to_teach, refuse_other_spellings, warn_of_lookalikes
from fecam_cli.run.context import Context
from fecam_cli.run.editing import save_moves
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.files import RunFiles
from fecam_cli.run.images import (
    paths_among,
    refuse_idle_columns,
    samples_by_folder,
    samples_of_class,
    unlabelled_samples,
)
from fecam_cli.run.indexing import classes_having, index_of
from fecam_cli.run.learning import Addition, learn_and_save
from fecam_cli.run.moving import Target, moved, owners_of
from fecam_cli.run.networks import (
    LoadedEncoders,
    reading_settings,
)
from fecam_cli.run.photo_defaults import (
    LARGER_NETWORK,
    SMALL_NETWORK,
    with_photo_defaults,
)
from fecam_cli.run.photo_network import (
    check_formula_early,
    check_photo_levels,
    encoder_to_learn_with,
    header_to_write,
)
from fecam_cli.run.pipeline import locked_for_training
from fecam_cli.run.protocol import warn_of_class_sizes
from fecam_cli.run.reviewing import review, whereabouts
from fecam_cli.run.small_changes import with_least_work
from fecam_cli.run.stages.train_base import adapt_on_photos
from fecam_cli.run.writer import Writer
from fecam_cli.settings import differences
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

NOTHING_TO_GAIN = 98  # percent of the photos are right already
MOST_TWINS_COMPARED = 50  # each pair is decoded again


class _Tally:
    """Counts each class's photos as they are read, and tells new ones from repeated ones.

    A photo with one of the `settled` fingerprints stays in the class that has it.
    """

    def __init__(
        self, classifier: IncrementalClassifier | None, samples: Samples, settled: Collection[int]
    ) -> None:
        self._settled = set(settled)
        self.left_alone: list[int] = []  # the rows of such photos that came under another class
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
        if fingerprint in self._settled:
            self.left_alone.append(row)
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
    check_photo_levels(context, samples.images_of())
    check_photo_levels(context, [each for each in images if isinstance(each, Image.Image)])
    is_sorted = label is None and all(map(was_written_by_sort, paths_among(images)))
    if not (is_sorted and context.files.stats) or machine.rank() > 0:
        return add_samples(context, encoders, samples, label is None)
    with context.locked() as locked, context.writer.grouping():
        moves = _follow_the_folders(locked, encoders, samples)
        with locked.reopened() as now:
            change = add_samples(now, encoders, samples, are_in_folders=True)
    return replace(
        change, description=context.writer.step or change.description or moves.description
    )


def _follow_the_folders(context: Context, encoders: LoadedEncoders, samples: Samples) -> Change:
    """Move the taught photos that a person has put into another of the folders of `sort`."""
    stats, encoder = context.files.require_stats(), encoder_to_learn_with(context, encoders)
    found, features = Embedder.of(context, encoder, fills_cache=True).samples(samples)
    photos, owners = index_of(found, features), owners_of(stats.classifier)
    in_folders = defaultdict(set)
    for name, rows in found.by_class.items():
        for fingerprint in photos.fingerprints[rows].tolist():
            in_folders[fingerprint].add(name)
    wishes = defaultdict[Target, list[int]](list)
    for fingerprint in (in_folders.keys() & owners.keys()).difference(stats.header.relabelled):
        name, *others = in_folders[fingerprint]
        if not others and owners[fingerprint] != name:
            wishes[name].append(fingerprint)
    arrays = {name: np.array(own, np.uint64) for name, own in wishes.items()}
    moves = moved(stats.classifier, context.files.index, photos, arrays)
    count = counted(sum(moves.counts.values()), "taught photo")
    if wishes:
        log.info("Moving %s to %s, as the folders now have it", count, some(wishes))
    return save_moves(context, moves, f"the moving of {count}")


def add_samples(
    context: Context,
    encoders: LoadedEncoders,
    samples: Samples,
    are_in_folders: bool = False,
    description: str | None = None,
) -> Change:
    """Learn labelled samples, and begin the classifier if the run has none.

    If their labels `are_in_folders` or lists, those yield to what `relabel` has decided.
    A `description` replaces the usual one of the step.
    """
    with with_photo_defaults(context, samples) as first:
        has_adapted = _adapt_if_asked(first, samples)
    if machine.rank() > 0:
        return Change(description=None, classes=[])
    # Another program may have begun the classifier meanwhile, and then it needs no defaults.
    with context.locked() as locked, with_photo_defaults(locked, samples) as context:
        files = context.files
        old = files.require_stats().classifier if files.has_stats_file else None
        encoder = encoder_to_learn_with(context, encoders)
        settled = files.stats.relabelled if files.stats and are_in_folders else ()
        tally = _Tally(old, samples, settled)
        new, features = Embedder.of(context, encoder).samples(samples, tally.count)
        photos = index_of(new, features)
        header = header_to_write(context, encoder, features)
        before = (old or header.empty_classifier()).with_formula(header.formula)
        before = before.with_trained_images(_just_trained_on(files, new, encoder.network))
        addition = Addition.of(before, files.index, new.by_class, photos)
        addition = replace(
            addition,
            classifier=with_least_work(files, addition.classifier),
            description=description or addition.description,
        )
        findings = review(before, addition.classifier, files.index, new, photos)
        change = learn_and_save(context, header, addition, with_new_backbone=has_adapted)

    _warn_of_unseen_differences(samples, tally.twins, encoder.network.preprocessing)
    warn_of_lookalikes(tally.fingerprints, new.by_class)
    if tally.left_alone:
        paths = [whereabouts(samples, row) for row in tally.left_alone]
        log.info("Leaving %s where `fecam relabel` put them", some(paths, 3))
    if unread := [n for n in samples.class_names if not (tally.total[n] or tally.repeated[n])]:
        log.warning("not added, as none of their images can be read: %s", some(unread))
    warn_of_class_sizes(header.formula, tally.total, header.source.width)
    added = [
        findings.completed(Added(n, change.gained.get(n, 0), tally.repeated[n], tally.total[n]))
        for n in samples.class_names
    ]
    why_not = _why_not_improve(header, added, tally.total.total())
    return replace(change, added=added, why_not_improve=why_not)


def add_counter_examples(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any]
) -> Change:
    """Learn that images like these are of none of the classes."""
    if not context.files.has_stats_file:
        raise FecamError(
            "counter-examples need classes to differ from", "first teach some with `fecam add`"
        )
    with context.locked() as locked:
        return _add_counter_examples(locked, encoders, images)


def _add_counter_examples(
    context: Context, encoders: LoadedEncoders, images: Sequence[Any]
) -> Change:
    files = context.files
    refuse_idle_columns(context.own_flags, paths_among(images))
    old, header = files.require_stats().classifier, files.require_header()
    _check_training_flags(context, require_network(header.source.network))
    samples = unlabelled_samples(images, reading_settings(context, header), lenient=False)
    if not samples:
        raise FecamError("there are no images to take as counter-examples")
    check_counter_example_count(len(samples))
    encoder = encoder_to_learn_with(context, encoders)
    found, features = Embedder.of(context, encoder).samples(Samples.of(samples))
    photos = index_of(found, features)
    owners = classes_having(old, photos.fingerprints)
    if owners:
        taught = np.isin(photos.fingerprints, np.concatenate(list(owners.values())))
        raise FecamError(
            f"{some(owners)} has {some(found.ids_of(np.flatnonzero(taught)))}, which cannot also "
            "be of no class",
            "leave those out, or first take them out with `fecam remove`",
        )

    header = header_to_write(context, encoder, features)
    rows = photos.rows(photos.fingerprints)
    more = CounterExamples(features[rows], photos.fingerprints[rows])
    new = old.with_formula(header.formula).with_counter_examples(more)
    total = len(new.counter_examples)
    count = total - len(old.counter_examples)
    description = f"the adding of {counted(count, 'counter-example')}" if count else None
    addition = Addition(new, files.index.joined(photos), {}, description)
    change = learn_and_save(context, header, addition)
    return replace(change, added=[Added(None, count, len(found) - count, total)])


def _just_trained_on(files: RunFiles, photos: Samples, network: Network) -> Fingerprints:
    """Return those of the photos of a run's first `add` that its adapters were trained on."""
    checkpoint = files.backbone
    if files.has_stats_file or not (network.adapted and checkpoint and checkpoint.is_of_photos):
        return NO_IMAGES
    spared = set(checkpoint.validation.samples if checkpoint.validation else ())
    is_spared = np.array([digest(each) in spared for each in photos.ids_of()], bool)
    is_of_class = np.isin(photos.class_names, checkpoint.trained_on.classes)[photos.labels]
    return np.asarray(photos.fingerprints)[is_of_class & ~is_spared]


def _why_not_improve(header: StatsHeader, added: Sequence[Added], photos: int) -> str | None:
    """Return why `improve` is unlikely to help, or None if it is likely to."""
    tested = sum(each.tested for each in added)
    right = sum(each.tested * (each.accuracy or 0) for each in added)
    network = require_network(header.source.network).name
    if header.features or network == ONNX:
        return "it needs a run that only `fecam add` has taught, on a network that is not ONNX"
    if right >= NOTHING_TO_GAIN * tested:
        return "there are hardly any mistakes to mend"
    if photos < FEWEST_TO_ADAPT_ON and network in (SMALL_NETWORK, LARGER_NETWORK, TRAINED):
        return f"it needs {counted(FEWEST_TO_ADAPT_ON - photos, 'more photo')} to adapt the network"
    return None


def _gather(context: Context, images: Sequence[Any], label: str | None) -> Samples:
    """Return the images as samples: of one class with a `label`, else by their folders or lists."""
    refuse_idle_columns(context.own_flags, paths_among(images))
    stats = context.files.stats
    taught = stats.class_names if stats else []
    if label is None:
        samples = samples_by_folder(images, context.asked)
        refuse_other_spellings(samples.class_names, taught, "teach it with `fecam add --label`")
        return samples
    name = class_to_teach(label, taught)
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
    check_formula_early(context)
    context.close()
    # The training is kept even if the adding fails, so it has a writer of its own.
    with locked_for_training(context.reopened(writer=Writer(context.directory))) as training:
        adapt_on_photos(training, samples)
    return True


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
            "to adapt it on all the photos so far, use `fecam improve`"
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
            some([whereabouts(samples, row) for _, row in different], 3),
            whereabouts(samples, different[0][0]),
            how.size,
            f"{how.size}x{how.size}",
        )
