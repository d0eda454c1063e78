"""What a run says of images: the nearest classes, a confidence, and whether it knows them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import Calibration, calibrate
from fecam_cli.classifier.scoring import row_blocks
from fecam_cli.data.samples import Samples
from fecam_cli.features.embedding import Encodes, embed_samples
from fecam_cli.features.encoders import fastest_encoder
from fecam_cli.records import Network
from fecam_cli.run.contents import open_stats
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.transaction import settle


@dataclass(frozen=True)
class Candidate:
    label: str
    distance: float
    confidence: float


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str  # the nearest class, even if the image is unknown
    confidence: float  # that the label is right, if the image is of one of the classes
    unknown: bool  # the image is like none of the classes
    top: list[Candidate]


@dataclass(frozen=True)
class Predictor:
    """One state of a run's classifier, with its network."""

    names: list[str]
    encoder: Encodes
    distances: Callable[[Floats], Floats]
    calibration: Calibration

    def answers(self, paths: Sequence[str], features: Floats, top: int) -> list[Prediction]:
        matrix, answers = self.distances(features), []
        novelty = self.calibration.novelty(matrix).tolist()
        for path, own, strange in zip(paths, matrix, novelty, strict=True):
            (chance,) = self.calibration.probabilities(own[None])
            order = np.argsort(own, kind="stable")[:top]
            nearest = [Candidate(self.names[k], float(own[k]), float(chance[k])) for k in order]
            best = nearest[0]
            answers.append(Prediction(path, best.label, best.confidence, strange > 1, nearest))
        return answers

    def predict(self, images: Samples, settings: Settings, top: int) -> list[Prediction]:
        readable, features = embed_samples(images, self.encoder, settings)
        paths, blocks = (
            readable.ids_of(),
            row_blocks(len(features), len(self.names), features.shape[1]),
        )
        return [each for rows in blocks for each in self.answers(paths[rows], features[rows], top)]


class Follower:
    """A run's latest classifier, held in memory. It may be asked from several threads."""

    def __init__(self, request: Request) -> None:
        self.request, self._turn = request, threading.Lock()
        self._loaded: tuple[object, Predictor] | None = None
        self._network: Network | None = None  # as the run records it

    def _signature(self) -> object:
        """What changes when the file is replaced, as it is never changed in place."""
        try:
            found = self.request.run.stats.stat()
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size

    def latest(self) -> Predictor:
        with self._turn:
            if not self._loaded or self._loaded[0] != self._signature():
                settle(self.request.run.root)
                self._loaded = self._signature(), self._load()
            return self._loaded[1]

    def _load(self) -> Predictor:
        request, encoder = self.request, self._loaded[1].encoder if self._loaded else None
        with open_stats(request.run) as stats:
            network, classifier = stats.header.source.network, stats.classifier
            if not encoder or network != self._network:
                encoder = fastest_encoder(network, request.places, request.settings)
            calibration = calibrate(classifier, scorer := classifier.scorer())
        self._network = network
        return Predictor(
            classifier.names, encoder, scorer, calibration.stricter(request.settings.strictness)
        )
