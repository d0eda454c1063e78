"""`predict`: the nearest classes of each image."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from fecam_cli import machine
from fecam_cli.classifier.backend import Floats, scoring_backend
from fecam_cli.classifier.confidence import calibrate
from fecam_cli.data.catalog import find_images
from fecam_cli.data.samples import Sample, Samples
from fecam_cli.errors import FecamError
from fecam_cli.features.embedding import NothingToReadError
from fecam_cli.features.encoders import fastest_encoder
from fecam_cli.run.answers import Follower, Prediction, Predictor
from fecam_cli.run.contents import open_stats
from fecam_cli.run.request import Request

STANDARD_INPUT = Path("-")
GROUP = 64  # the most images that are answered together, when answers are printed as they come


def _named(lines: Iterable[bytes]) -> Iterator[Path]:
    """A path for each line, as `find`, `dir` or a spreadsheet writes them."""
    for line in lines:
        if b"\0" in line:
            raise FecamError(
                "standard input has a zero byte, as UTF-16 and `find -print0` write: "
                "give one path on each line, in UTF-8"
            )
        for text in map(os.fsdecode, line.removeprefix(b"\xef\xbb\xbf").splitlines()):
            if trimmed := text.strip().strip('"'):
                yield Path(text if os.path.lexists(text) else trimmed)


def _images(request: Request, paths: Sequence[Path], lines: Iterable[bytes]) -> Iterator[Sample]:
    settings = request.settings
    files = [path for path in paths if path != STANDARD_INPUT]
    if files and not settings.skip_broken:
        yield from find_images(files, settings)
        files = []
    for path in chain(files, _named(lines) if STANDARD_INPUT in paths else ()):
        try:
            yield from find_images([path], settings)
        except FecamError:  # it then counts as a broken image, which --skip-broken passes over
            yield Sample(str(path), path, "")


def predict(
    request: Request, paths: Sequence[Path], lines: Iterable[bytes], top: int
) -> list[Prediction]:
    """The answers for some paths. "-" stands for those in `lines`."""
    with open_stats(request.run) as stats:
        request.check_columns(paths)
        if not (images := list(_images(request, paths, lines))):
            return []
        classifier, names = stats.classifier, stats.header.class_names

        def distances(features: Floats) -> Floats:
            """Class by class from the file, so that memory does not grow with their number."""
            job = len(features), len(names), classifier.feature_dim
            return classifier.distances(features, scoring_backend(request.settings.device, *job))

        encoder = fastest_encoder(stats.header.source.network, request.places, request.settings)
        calibration = calibrate(classifier, distances).stricter(request.settings.strictness)
        predictor = Predictor(names, encoder, distances, calibration)
        return predictor.predict(Samples.of(images), request.settings, top)


def predict_as_they_come(
    request: Request, paths: Sequence[Path], lines: Iterable[bytes], top: int
) -> Iterator[Prediction]:
    """The same answers, each as soon as its path has come, from the run's latest classifier."""
    request.check_columns(paths)
    (follower := Follower(request)).latest()
    for group in machine.as_they_come(_images(request, paths, lines), GROUP):
        with suppress(NothingToReadError):  # they are listed as skipped
            yield from follower.latest().predict(Samples.of(group), request.settings, top)
