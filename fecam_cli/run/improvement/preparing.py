"""What comes before any trial: the checks, and the photos as the run's own network sees them."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.data.catalog import labelled_images
from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.graphs import is_bundled
from fecam_cli.features.loading import require_network
from fecam_cli.records import name_digest
from fecam_cli.run.context import Context
from fecam_cli.run.improvement.candidates import present_candidate
from fecam_cli.run.improvement.finding import TaughtPhotos
from fecam_cli.run.improvement.trials import Trial, TrialRunner, seconds_per_photo
from fecam_cli.run.indexing import index_of
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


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


def _classes_trained_on(header: StatsHeader) -> list[str]:
    """Return the classes that the network was trained on, under any name that they had."""
    task = require_network(header.source.network).trained_on
    learned = set(map(name_digest, task.classes if task else []))
    return [
        name
        for name in header.class_names
        if not learned.isdisjoint([name_digest(name), *header.former_names.get(name, ())])
    ]


def _trained_on(context: Context, photos: TaughtPhotos) -> np.ndarray:
    """Return which photos the run's network was trained on, or may have been."""
    stats = context.files.require_stats()
    trained_on = stats.classifier.is_trained_on(photos.fingerprints)
    if not len(stats.classifier.trained_images):  # there is no record, as in a run of fecam 0.2
        is_older = ~np.isin(photos.fingerprints, context.files.index.fingerprints)
        for name in _classes_trained_on(stats.header):
            trained_on[photos.classes[name]] |= is_older[photos.classes[name]]
    return trained_on


def _present_index(context: Context, encoder: Encodes, photos: TaughtPhotos) -> PhotoIndex:
    """Return the photos as the run's network sees them. It reads those that the index lacks."""
    known, fingerprints = context.files.index, photos.fingerprints
    is_known = np.isin(fingerprints, known.fingerprints)
    features = np.zeros((len(fingerprints), encoder.feature_dim), np.float32)
    if is_known.any():
        places = np.flatnonzero(is_known)[np.argsort(fingerprints[is_known])]
        features[places] = known.features[known.rows(fingerprints)]  # both by rising fingerprint
    if not is_known.all():
        strict = replace(context.asked, skip_broken=False)
        features[~is_known] = embed_samples(photos.samples.take(~is_known), encoder, strict)[1]
    return index_of(photos.samples, features)


def list_checks(context: Context, folder: Path | None) -> Samples | None:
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


def new_runner(
    context: Context, encoders: LoadedEncoders, photos: TaughtPhotos, listed: Samples | None = None
) -> TrialRunner:
    """Return the runner of trials on these photos, and on any that `--check` has `listed`."""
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
        candidate=present_candidate(context),
        network=network,
        index=_present_index(context, encoder, photos),
        trained_on=_trained_on(context, photos),
        checks=features,
        seconds=seconds_per_photo(encoder),
    )
    return TrialRunner(context, photos, checks, present)
