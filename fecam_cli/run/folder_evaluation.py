"""`evaluate FOLDER`: scoring the classifier on labelled photos."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.command_settings import SCORING_A_FOLDER
from fecam_cli.data.catalog import labelled_images
from fecam_cli.data.containers import fetched
from fecam_cli.data.folders import class_name
from fecam_cli.data.images import open_image
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.errors import some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.metrics import per_class
from fecam_cli.evaluation.replay import Evaluation
from fecam_cli.features.embedding import embed_samples
from fecam_cli.features.encoders import with_precision
from fecam_cli.records import INT8, Network, Task, digest
from fecam_cli.report.results import Coverage, Mistake, Result, Unknowns
from fecam_cli.run.answers import judge_for
from fecam_cli.run.class_names import tidy_name
from fecam_cli.run.context import Context
from fecam_cli.run.images import refuse_idle_columns
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.outputs import (
    Drawing,
    check_distances_file,
    publish_evaluation,
    saving_distances,
)
from fecam_cli.run.stages.evaluate import header_to_score
from fecam_cli.settings import Settings
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)

CONFIDENCE_LEVELS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)


def evaluate_folder(
    context: Context,
    encoders: LoadedEncoders,
    folder: Path,
    drawing: Drawing,
    distances: Path | None,
) -> Result:
    """Score the photos in a folder of class folders, or in a list, and write the result."""
    files = context.files
    SCORING_A_FOLDER.refuse(context.own_flags)
    refuse_idle_columns(context.own_flags, [folder])
    drawing.check(files)
    if distances:
        check_distances_file(files, distances, context.force)
    header = header_to_score(context)
    classifier = files.require_stats().classifier.with_formula(header.formula)
    network = with_precision(header.source.network, context.asked)
    listed = Samples.of(labelled_images(folder, "test", context.asked))
    photos, features = embed_samples(listed, encoders.exact(context, network), context.asked)
    _warn_of_what_skews_the_score(classifier, photos)

    judge, blocks = judge_for(context, header, classifier), list[tuple[np.ndarray, ...]]()

    def note_answers(matrix: Floats) -> None:
        """Keep the nearest class, the confidence and the novelty of the next rows."""
        start = sum(len(block[0]) for block in blocks)
        points = on_sphere(features[start : start + len(matrix)], classifier.space)
        verdicts = judge.verdicts(points, matrix.astype(np.float64))
        confidence = verdicts.confidences.max(axis=1)
        blocks.append((matrix.argmin(axis=1), confidence, verdicts.novelty > 1, verdicts.unknown))

    names = classifier.names
    tasks, width = [Task(classes=names)], features.shape[1]
    evaluation = Evaluation(tasks, photos, features.__getitem__, width, needs_known_images=False)
    backend = evaluation.backend(context.asked.device)
    fields = _provenance(header, network, folder, photos)
    with saving_distances(distances, names, photos) as watchers:
        watchers.append(note_answers)
        result = evaluation.score_classifier(classifier, backend, watchers, **fields)
    answers, confidence, is_novel, unknown = map(np.concatenate, zip(*blocks, strict=True))
    result = _with_details(result, names, photos, evaluation.truth, answers, confidence, unknown)
    levels = sorted({*CONFIDENCE_LEVELS, judge.min_confidence})
    is_right, is_foreign = answers == evaluation.truth, evaluation.truth == len(names)
    coverage = [
        _coverage(level, ~is_novel & (confidence >= level), is_right, is_foreign)
        for level in levels
    ]
    result = replace(result, coverage=coverage, min_confidence=judge.min_confidence)
    publish_evaluation(context, result, drawing, thumbnails=_thumbnails(result, photos, network))
    return result


def _coverage(
    level: float, is_answered: np.ndarray, is_right: np.ndarray, is_foreign: np.ndarray
) -> Coverage:
    """Return what becomes of the photos at one least confidence."""
    return Coverage(
        min_confidence=level,
        answered=int(is_answered.sum()),
        right=int((is_answered & is_right).sum()),
        foreign=int((is_answered & is_foreign).sum()),
    )


def _warn_of_what_skews_the_score(classifier: IncrementalClassifier, photos: Samples) -> None:
    learned = np.concatenate([each.fingerprints for each in classifier.summaries.values()])
    if count := int(np.isin(np.asarray(photos.fingerprints), learned).sum()):
        log.warning(
            "the classifier learned from %d of these %d images, which flatters its accuracy",
            count,
            len(photos),
        )
    if untaught := [name for name in photos.by_class if name not in classifier.appearances]:
        log.warning("the accuracy leaves out the classes that were not taught: %s", some(untaught))
    spellings = {tidy_name(name).casefold(): name for name in classifier.names}
    for name in untaught:
        if taught := spellings.get(tidy_name(name).casefold()):
            log.warning("if '%s' is the class '%s', give it that very name", name, taught)


def _provenance(header: StatsHeader, network: Network, folder: Path, photos: Samples) -> dict:
    """Return the fields of a result that say which classifier scored which photos."""
    used = replace(Settings.recorded(header.settings), int8=network.is_int8 or None)
    source = replace(header.source, network=network)
    fingerprints = [f"{each:x}" for each in np.asarray(photos.fingerprints).tolist()]
    images = digest(fingerprints, INT8) if network.is_int8 else digest(fingerprints)
    return provenance.shared_fields(source, used.given(), "fit", {}) | {
        "identity": provenance.identity(header.source, header.identity, images),
        "commands": [],
        "dataset": class_name(folder.resolve().name),
        "folder": class_name(str(folder.resolve())),
    }


def _with_details(
    result: Result,
    names: list[str],
    photos: Samples,
    truth: Indices,
    answers: Indices,
    confidence: Floats,
    unknown: np.ndarray,
) -> Result:
    """Return the result with each class's accuracy, the mistakes, and the counts of "unknown".

    `truth` and `answers` are positions in `names`; the truth of an untaught class lies beyond them.
    """
    is_taught = truth < len(names)
    unknowns = Unknowns(
        known_images=int(is_taught.sum()),
        refused=int(unknown[is_taught].sum()),
        foreign_images=int((~is_taught).sum()),
        caught=int(unknown[~is_taught].sum()),
    )
    wrong = np.flatnonzero(is_taught & (answers != truth))
    mistakes = [
        Mistake(
            path=photos.ids[row].decode(),
            label=photos.class_names[photos.labels[row]],
            predicted=names[answers[row]],
            confidence=float(confidence[row]),
            unknown=bool(unknown[row]),
        )
        for row in wrong[np.argsort(-confidence[wrong], kind="stable")]
    ]
    scores = per_class(answers, truth, names)
    return replace(result, per_class=scores, mistakes=mistakes, unknowns=unknowns)


def _thumbnails(result: Result, photos: Samples, network: Network) -> Iterator[str]:
    """Yield pictures of the first mistakes. They are read only if a page is drawn."""
    from fecam_cli.report.gallery import MOST_PICTURES, SIDE, thumbnail

    images = dict(zip(photos.ids_of(), photos.images_of(), strict=True))
    for image in fetched(images[each.path] for each in result.mistakes[:MOST_PICTURES]):
        yield thumbnail(open_image(image, network.preprocessing.levels, side=SIDE))
