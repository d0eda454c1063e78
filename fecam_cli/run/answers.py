"""What a run says of images: the nearest classes, a confidence, and whether it knows them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fecam_cli.classifier.backend import Floats, scoring_backend
from fecam_cli.classifier.calibrating import judge_of
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.confidence import Judge
from fecam_cli.classifier.formula import Space
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.scoring import row_blocks
from fecam_cli.data.samples import Samples
from fecam_cli.errors import UsageError
from fecam_cli.features.embedding import Encodes, embed, embed_samples, list_skipped
from fecam_cli.records import digest
from fecam_cli.run.context import Context
from fecam_cli.run.files import no_classifier
from fecam_cli.run.images import paths_among, refuse_idle_columns, unlabelled_samples
from fecam_cli.run.networks import LoadedEncoders, reading_settings
from fecam_cli.run.photo_network import heap_embedder
from fecam_cli.settings import Settings
from fecam_cli.store.features import Features
from fecam_cli.store.stats import StatsFile, StatsHeader


@dataclass(frozen=True)
class Candidate:
    label: str
    distance: float
    confidence: float


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str  # the nearest class, even if the image is unknown
    confidence: float  # the chance that the label is right, allowing for untaught classes
    unknown: bool  # its novelty is above 1, or its confidence below the least that is asked for
    novelty: float  # above 1, the image is like none of the classes
    top: list[Candidate]


@dataclass(frozen=True)
class Unreadable:
    """What `predict_each` yields in the place of an image that `--skip-broken` passes over."""

    path: str
    error: str


def answers_of(
    paths: Sequence[str],
    features: Floats,
    matrix: Floats,
    classes: "IncrementalClassifier | Predictor",
    judge: Judge,
    top: int,
) -> list[Prediction]:
    """Return the answer for each row of features, given the `matrix` of its distances."""
    names, answers = classes.names, []
    verdicts = judge.verdicts(on_sphere(features, classes.space), matrix.astype(np.float64))
    for path, distances, chances, novelty, unknown in zip(paths, matrix, *verdicts, strict=True):
        nearest = [
            Candidate(names[k], float(distances[k]), float(chances[k]))
            for k in np.argsort(distances, kind="stable")[:top]
        ]
        label, confidence = nearest[0].label, nearest[0].confidence
        answers.append(Prediction(path, label, confidence, bool(unknown), float(novelty), nearest))
    return answers


@dataclass(frozen=True)
class Predictor:
    """One state of a run's classifier, with its network."""

    names: list[str]
    encoder: Encodes
    distances: Callable[[Floats], Floats]  # from features (N, D) to distances (N, classes)
    space: Space
    judge: Judge
    settings: Settings  # for reading images
    version: str  # a digest of all that decides an answer

    def answers(self, paths: Sequence[str], features: Floats, top: int) -> list[Prediction]:
        """Return the answer for each row of features, with its `top` nearest classes."""
        return answers_of(paths, features, self.distances(features), self, self.judge, top)

    def predict(self, images: Samples, top: int) -> list[Prediction]:
        """Return the answer for each image that can be read."""
        readable, features = embed_samples(images, self.encoder, self.settings)
        paths, answers = readable.ids_of(), []
        for rows in row_blocks(len(features), len(self.names), features.shape[1]):
            answers += self.answers(paths[rows], features[rows], top)
        return answers

    def predict_all(self, images: Samples, top: int) -> list[Prediction | Unreadable]:
        """Return something for each of a few images, even for one that is skipped as broken."""
        batches = list(embed(images.images_of(), self.encoder, self.settings, None))
        paths, faults = images.ids_of(), [fault for batch in batches for fault in batch.faults]
        list_skipped(faults)
        features = np.concatenate([batch.features[batch.kept] for batch in batches])
        readable = [path for path, fault in zip(paths, faults, strict=True) if not fault]
        answers = iter(self.answers(readable, features, top) if readable else ())
        pairs = zip(paths, faults, strict=True)
        return [Unreadable(path, fault) if fault else next(answers) for path, fault in pairs]


def judge_for(context: Context, header: StatsHeader, classifier: IncrementalClassifier) -> Judge:
    """Return a classifier's judge, as strict as the settings or else its header say."""
    asked = context.asked.over(Settings(min_confidence=header.min_confidence))
    return judge_of(classifier, asked.strictness, asked.min_confidence)


def open_classifier(context: Context) -> StatsFile:
    """Open `stats.h5` alone, since answers need none of the run's other files."""
    try:
        return StatsFile(context.writer.latest(context.directory.stats))
    except FileNotFoundError:
        raise no_classifier(context.directory) from None


def _predictor(
    context: Context,
    encoders: LoadedEncoders,
    stats: StatsFile,
    distances: Callable[[Floats], Floats],
) -> Predictor:
    encoder = encoders.fastest(context, stats.header.source.network)
    classifier, settings = stats.classifier, reading_settings(context, stats.header)
    judge = judge_for(context, stats.header, classifier)
    counter_examples = classifier.counter_examples.fingerprints.tolist()
    limits = vars(judge.calibration), judge.strictness, judge.min_confidence, counter_examples
    version = digest(
        stats.header.identity, stats.header.unsettled, encoder.network.definition, limits
    )
    return Predictor(
        classifier.names, encoder, distances, classifier.space, judge, settings, version
    )


@contextmanager
def streaming_predictor(context: Context, encoders: LoadedEncoders) -> Iterator[Predictor]:
    """Yield a predictor that reads the classes one by one, which bounds its memory."""
    with open_classifier(context) as stats, ThreadPoolExecutor(1) as reader:
        first_classes = reader.submit(stats.classifier.with_cached_models)  # as the network loads

        def distances(features: Floats) -> Floats:
            classifier = first_classes.result()
            sizes = len(features), len(classifier.names), classifier.feature_dim
            return classifier.distances(features, scoring_backend(context.asked.device, *sizes))

        yield _predictor(context, encoders, stats, distances)


def file_version(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


class ReloadingPredictor:
    """Holds a run's classifier in memory, and loads it again when it changes. It is thread-safe."""

    def __init__(self, encoders: LoadedEncoders) -> None:
        self._encoders, self._lock = encoders, threading.Lock()
        self._predictor: Predictor | None = None
        self._version: object = None

    def latest(self, context: Context) -> Predictor:
        """Return the predictor for the run as it is now."""
        with self._lock:
            files = context.writer.latest(context.directory.stats), context.directory.toml
            version = (context.flags, *map(file_version, files))
            if self._predictor is None or version != self._version:
                with open_classifier(context) as stats:
                    scorer = stats.classifier.scorer()
                    self._predictor = _predictor(context, self._encoders, stats, scorer)
                self._version = version
            return self._predictor


def check_top(top: object) -> None:
    """Refuse a `top` that is no number of classes."""
    if not isinstance(top, int | np.integer) or top < 1:
        raise UsageError(f"--top must be a whole number from 1 up, not {top!r}")


def predict(
    context: Context, predictor: Predictor, images: Sequence[Any], top: int
) -> list[Prediction]:
    """Return the answer for each of these images, and for each image in these folders."""
    check_top(top)
    refuse_idle_columns(context.own_flags, paths_among(images))
    samples = unlabelled_samples(
        images, predictor.settings, lenient=bool(context.asked.skip_broken)
    )
    return predictor.predict(Samples.of(samples), top) if samples else []


def features_of(context: Context, encoders: LoadedEncoders, images: Sequence[Any]) -> Features:
    """Return the features of these images, from the network that the classifier learns with."""
    settings = reading_settings(context, context.files.stats)
    samples = Samples.of(unlabelled_samples(images, settings, lenient=bool(settings.skip_broken)))
    embedder = heap_embedder(context, encoders, samples)
    if not len(samples):
        return np.empty((0, embedder.encoder.feature_dim), np.float32)
    return embedder.samples(samples)[1]
