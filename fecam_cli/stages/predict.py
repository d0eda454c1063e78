"""`predict`: the nearest classes of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fecam_cli.data.folders import find_images
from fecam_cli.methods.scoring import distances
from fecam_cli.stages.inputs import open_stats
from fecam_cli.stages.photos import embed_for
from fecam_cli.stages.request import Request
from fecam_cli.stages.trial import scoring_backend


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
        files, names = find_images(paths), stats.about.class_names
        found = embed_for(request, stats.about.source.network, files)
        backend = scoring_backend(request.settings, found.features, len(names))
        matrix = distances(stats.classifier(), found.features, len(names), backend)
    predictions = []
    for row, own in zip(found.rows, matrix, strict=True):
        nearest = [Candidate(names[k], float(own[k])) for k in np.argsort(own, kind="stable")[:top]]
        path = str(files[row]).encode(errors="backslashreplace").decode()
        predictions.append(Prediction(path, nearest[0].label, nearest))
    return predictions
