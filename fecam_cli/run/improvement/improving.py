"""`improve` from its first check to the swap, and the adapting again that follows a `forget`."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fecam_cli import machine
from fecam_cli.data.catalog import labelled_images
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, UsageError, counted, some
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.graphs import is_bundled
from fecam_cli.features.loading import require_network
from fecam_cli.limits import FEWEST_TO_ADAPT_ON
from fecam_cli.run.context import Context
from fecam_cli.run.images import refuse_idle_columns
from fecam_cli.run.improvement.finding import COUNTER_EXAMPLES, TaughtPhotos, find_photos
from fecam_cli.run.improvement.recipes import Ideas, present_recipe
from fecam_cli.run.improvement.search import NO_TIME, Attempt, Search
from fecam_cli.run.improvement.swapping import keep_present, swap
from fecam_cli.run.improvement.workshop import Trial, Workshop, seconds_per_photo
from fecam_cli.run.indexing import index_of
from fecam_cli.run.networks import LoadedEncoders, reading_settings
from fecam_cli.run.photo_defaults import usual_side
from fecam_cli.settings import DEFAULT_MINUTES, Settings
from fecam_cli.store.photo_index import PhotoIndex

log = logging.getLogger(__name__)

MOST_NAMED = 20  # of the photos that are gone
FEWEST_TESTED = 10  # below which a network's own photos test it, though they flatter it


@dataclass(frozen=True, kw_only=True)
class Tried:
    """One network that `improve` looked at. Percentages are on the same photos."""

    network: str
    outcome: str  # "chosen", "present", "no better" or "not tried"
    accuracy: float | None = None
    present_accuracy: float | None = None  # of the network that the run had
    photos: int = 0  # that both were tested on
    milliseconds: float | None = None  # that it takes for one photo, on this machine
    reason: str | None = None  # why it was not tried


@dataclass(frozen=True, kw_only=True)
class Improvement:
    """What `improve` found. These fields are the keys of its JSON. It is false if none was made."""

    before: float | None  # the accuracy in percent
    after: float | None  # on the same photos
    tried: list[Tried]  # the run's own network first
    network: str  # that the run has now
    description: str | None  # of the change
    judged_on: str | None  # the folder of `--check`, or None for held-out photos
    missing: list[str]  # the photos that were not found, as far as their paths are known
    out_of_time: bool = False  # more could be tried

    def __bool__(self) -> bool:
        return self.description is not None


def obstacle(context: Context) -> FecamError | None:
    """Return why the run's classifier cannot be learned again from photos, if there is a reason."""
    files = context.files
    header = files.require_header()
    network = require_network(header.source.network)
    if header.features or files.has_store_files:
        return FecamError(
            "the run has the features of a data set, and `fecam improve` is for a run that only "
            "`fecam add` has taught",
            "use `fecam run --adapt`, or `fecam tune`",
        )
    if is_bundled(network, context.directory.root):
        return FecamError(
            f"{context.directory.root} is a bundle, whose network cannot change",
            "improve the run that it was made from, and bundle that again",
        )
    return None


def _find(context: Context, folders: Sequence[Path]) -> TaughtPhotos:
    stats = context.files.require_stats()
    how = require_network(stats.header.source.network).preprocessing
    settings = reading_settings(context, stats.header)
    return find_photos(stats.classifier, context.files.index, folders, how, settings)


def _describe_missing(photos: TaughtPhotos) -> str:
    """Return how many photos are gone, of which classes, and the paths that they had."""
    places = [place for own in photos.missing.values() for place in own]
    owners = [name for name in photos.missing if name != COUNTER_EXAMPLES]
    of_whom = f"of {some(owners)}" if owners else "among the counter-examples"
    text = f"{counted(len(places), 'photo')} {of_whom} cannot be found"
    paths = sorted(filter(None, places))
    if len(paths) < len(places):
        text += f" (the run has no path for {len(places) - len(paths):,} of them)"
    return f"{text}. It looked for {some(paths, MOST_NAMED)}" if paths else text


def _check_enough_are_found(context: Context, photos: TaughtPhotos, can_undo: bool) -> None:
    """Refuse to learn again if a class would be lost or crippled, and else name what is gone."""
    if not photos.missing:
        return
    cause = _describe_missing(photos)
    remedy = "name the folders that have them now, as in `fecam improve FOLDER`"
    if empty := [name for name, rows in photos.classes.items() if not len(rows)]:
        raise FecamError(
            f"{cause}. That leaves none of {some(empty)}, so nothing was changed",
            f"{remedy}, or give up those classes with `fecam forget`",
        )
    halved = [n for n, rows in photos.classes.items() if len(photos.missing.get(n, ())) > len(rows)]
    if (halved or not can_undo) and not context.force:
        raise FecamError(
            f"{cause}. Nothing was changed", f"{remedy}, or add --force to go on without them"
        )
    log.warning("%s. A new network will be without them", cause)


def _present_index(context: Context, encoder: Encodes, photos: TaughtPhotos) -> PhotoIndex:
    """Return the photos as the run's network sees them. It reads those that the index lacks."""
    known, fingerprints = context.files.index, photos.fingerprints
    is_known = np.isin(fingerprints, known.fingerprints)
    features = np.zeros((len(fingerprints), encoder.feature_dim), np.float32)
    trained_on = np.zeros(len(fingerprints), bool)
    if is_known.any():
        rows = known.rows(fingerprints)  # by rising fingerprint
        places = np.flatnonzero(is_known)[np.argsort(fingerprints[is_known])]
        features[places], trained_on[places] = known.features[rows], known.trained_on[rows]
    if not is_known.all():
        strict = replace(context.asked, skip_broken=False)
        features[~is_known] = embed_samples(photos.samples.take(~is_known), encoder, strict)[1]
        learned = encoder.network.trained_on.classes if encoder.network.trained_on else []
        for name in set(learned).intersection(photos.classes):  # any of its photos, then
            trained_on[photos.classes[name]] |= ~is_known[photos.classes[name]]
    return index_of(photos.samples, features, trained_on)


def _list_checks(context: Context, folder: Path | None) -> Samples | None:
    """Return the photos in the folder of `--check` that are of the classifier's classes."""
    if folder is None:
        return None
    names = context.files.require_header().class_names
    listed = Samples.of(labelled_images(folder, "test", context.asked))
    untaught = set(listed.class_names).difference(names)
    if len(untaught) == len(listed.class_names):
        raise FecamError(
            f"no photo in {folder} is of a class that was taught ({some(names)})",
            "give its folders those names",
        )
    if untaught:
        log.warning(
            "--check leaves out the classes that were not taught: %s", some(sorted(untaught))
        )
    return listed.without(untaught)[0]


def _workshop(
    context: Context, encoders: LoadedEncoders, photos: TaughtPhotos, listed: Samples | None = None
) -> tuple[Workshop, Trial]:
    """Return the place for trials on these photos, and the trial of the run's own network."""
    network = require_network(context.files.require_header().source.network)
    encoder = encoders.exact(context, network)
    checks, features = photos.samples.take(np.empty(0, int)), np.empty((0, 0), np.float32)
    if listed:
        checks, features = embed_samples(listed, encoder, context.asked)
        is_new = ~np.isin(np.asarray(checks.fingerprints), photos.fingerprints)
        if not is_new.any():
            raise FecamError(
                "the classifier has learned every photo of --check, so they cannot test it",
                "name photos that it has not seen, or leave that out",
            )
        if not is_new.all():
            log.warning("--check leaves out %s that it has learned", counted(sum(~is_new), "photo"))
        checks, features = checks.take(is_new), features[is_new]
    present = Trial(
        recipe=present_recipe(context),
        network=network,
        index=_present_index(context, encoder, photos),
        checks=features,
        seconds=seconds_per_photo(encoder),
    )
    return Workshop(context, photos, checks, present.index), present


def _testable(present: Trial, workshop: Workshop) -> Trial:
    """Return the run's own trial, with all its photos to test on if it has too few others."""
    trained_on = present.index.trained_on
    if len(workshop.checks) or not trained_on.any() or (~trained_on).sum() >= FEWEST_TESTED:
        return present
    log.warning(
        "the run's network may have been adapted on all its photos, which flatters it: for a fair "
        "test, give other photos with --check"
    )
    return replace(present, index=replace(present.index, trained_on=np.zeros_like(trained_on)))


def _row(attempt: Attempt, present: Attempt, chosen: Trial) -> Tried:
    if not (attempt.trial and attempt.marks and present.marks):
        return Tried(network=attempt.description, outcome="not tried", reason=attempt.reason)
    outcome = "chosen" if attempt.trial is chosen else "no better"
    return Tried(
        network=attempt.description,
        outcome="present" if attempt is present else outcome,
        accuracy=attempt.marks.accuracy_beside(present.marks),
        present_accuracy=present.marks.accuracy_beside(attempt.marks),
        photos=int((attempt.marks.is_tested & present.marks.is_tested).sum()),
        milliseconds=1000 * attempt.trial.seconds,
    )


def _missing_paths(photos: TaughtPhotos) -> list[str]:
    return sorted(place for own in photos.missing.values() for place in own if place)


def improve(
    context: Context,
    encoders: LoadedEncoders,
    folders: Sequence[Path],
    check: Path | None,
    minutes: float | None,
) -> Improvement:
    """Try other networks on the run's photos, and swap in the best if it beats the run's own."""
    minutes = DEFAULT_MINUTES if minutes is None else minutes
    if not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, not {minutes!r}")
    if machine.world_size() > 1:
        raise UsageError("`fecam improve` runs as one process", "start it without torchrun")
    deadline, files = time.monotonic() + 60 * minutes, context.files
    refuse_idle_columns(context.own_flags, [*folders, *filter(None, [check])])
    if error := obstacle(context):
        raise error
    listed, photos = _list_checks(context, check), _find(context, folders)
    must_adapt_again = files.require_header().network_remembers and can_adapt_again(context)
    _check_enough_are_found(context, photos, can_undo=not must_adapt_again)
    if must_adapt_again:
        return _adapt_again(context, encoders, photos)
    if len(photos.classes) < 2:
        raise FecamError("one class has nothing to be told apart from", "first `fecam add` another")

    log.info(
        "Trying other networks on %s, for up to %g minutes",
        counted(len(photos.samples), "photo"),
        minutes,
    )
    workshop, present = _workshop(context, encoders, photos, listed)
    ideas = Ideas(context.asked.only("network", "training"), usual_side(photos.samples))
    is_overwritable = files.backbone is None or files.backbone.is_of_photos
    can_adapt = is_overwritable and context.asked.adapt is not False
    search = Search(workshop=workshop, ideas=ideas, deadline=deadline, can_adapt=can_adapt)
    if search.begin(_testable(present, workshop)).is_tested.sum() < 2:
        raise FecamError(
            "the classes have no photos to spare for testing",
            "add more to each, or give other photos with --check",
        )
    is_other_network = context.flags.backbone not in (None, present.recipe.settings.backbone)
    search.run(ideas.as_asked(present.recipe, is_other_network))

    attempts, (winner, _) = list(search.attempts.values()), search.best
    tried = [_row(each, attempts[0], winner) for each in attempts]
    chosen = next((each for each in tried if each.outcome == "chosen"), tried[0])
    if chosen is tried[0]:
        description = None
        keep_present(workshop)
    else:
        description = f"the change of the network to {chosen.network}"
        swap(workshop, winner, description)
    return Improvement(
        before=chosen.present_accuracy,
        after=chosen.accuracy,
        tried=tried,
        network=chosen.network,
        description=description,
        judged_on=str(check) if check else None,
        missing=_missing_paths(photos),
        out_of_time=any(each.reason == NO_TIME for each in attempts),
    )


def can_adapt_again(context: Context) -> bool:
    """Return whether the run's network is a pretrained one with adapters that fecam can replace."""
    files = context.files
    network = files.stats.source.network if files.stats else None
    is_own = network and files.backbone and files.backbone.weights == network.weights
    return bool(is_own and files.backbone and files.backbone.is_of_photos and not obstacle(context))


def _adapt_again(context: Context, encoders: LoadedEncoders, photos: TaughtPhotos) -> Improvement:
    """Replace adapters that have learned from a forgotten class, by the same training without it.

    Where the other photos are too few to adapt on, the pretrained network takes their place.
    """
    assert context.files.backbone is not None
    earlier = Settings.recorded(context.files.backbone.settings)
    log.info("Making the network again without what was forgotten")
    workshop, present = _workshop(context, encoders, photos)
    recipe = present.recipe.frozen
    if len(photos.classes) > 1 and sum(map(len, photos.classes.values())) >= FEWEST_TO_ADAPT_ON:
        training = earlier.only("epochs", "lr", "weight_decay", "seed")
        recipe = workshop.adapted(recipe, replace(training, img_size=earlier.train_size))
    trial = workshop.finished(recipe) or workshop.run(
        recipe, workshop.encoder(recipe), present.seconds
    )
    swap(workshop, trial, None)
    log.info("The network is now %s, and keeps nothing of what was forgotten", recipe.describe())
    return Improvement(
        before=None,
        after=None,
        tried=[],
        network=recipe.describe(),
        description="the making of the network without what was forgotten",
        judged_on=None,
        missing=_missing_paths(photos),
    )


def adapt_again_if_possible(context: Context, encoders: LoadedEncoders) -> None:
    """Make the network forget too, if the other classes' photos are at hand. Else say why not."""
    photos = _find(context, [])
    if not photos.missing:
        _adapt_again(context, encoders, photos)
        return
    log.warning(
        "the network keeps what it learned from the forgotten photos. It cannot be adapted again "
        "without them, as %s. To finish, name the folders that have those: `fecam improve FOLDER`",
        _describe_missing(photos),
    )
