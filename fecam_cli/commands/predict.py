"""`predict`: the nearest classes of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.data.catalog import find_images
from fecam_cli.data.samples import Samples
from fecam_cli.features.embedding import embed_samples
from fecam_cli.run.contents import open_stats
from fecam_cli.run.networks import encoder_for
from fecam_cli.run.request import Request


@dataclass(frozen=True)
class Candidate:
    label: str
    distance: float


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    top: list[Candidate]


def predict(request: Request, paths: Sequence[Path], top: int) -> list[Prediction]:
    with open_stats(request.run) as stats:
        request.check_columns(paths)
        listed, names = Samples.of(find_images(paths, request.settings)), stats.header.class_names
        encoder = encoder_for(request, stats.header.source.network)
        samples, features = embed_samples(listed, encoder, request.settings)
        backend = scoring_backend(request.settings.device, features, len(names))
        matrix = stats.classifier.distances(features, backend)
    predictions = []
    for path, own in zip(samples.ids_of(), matrix, strict=True):
        nearest = [Candidate(names[k], float(own[k])) for k in np.argsort(own, kind="stable")[:top]]
        predictions.append(Prediction(path, nearest[0].label, nearest))
    return predictions
