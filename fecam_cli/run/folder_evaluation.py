"""`evaluate FOLDER`: scoring the classifier on labelled photos."""

import logging
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.centres import on_sphere
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.twins import are_near_copies
from fecam_cli.command_settings import SCORING_A_FOLDER
from fecam_cli.data.catalog import labelled_images
from fecam_cli.data.containers import fetched
from fecam_cli.data.folders import class_name
from fecam_cli.data.images import open_image
from fecam_cli.data.leaks import were_trained_on
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.data.sorted_folders import was_written_by_sort
from fecam_cli.errors import some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.caveats import collecting_warnings, with_warnings
from fecam_cli.evaluation.metrics import per_class
from fecam_cli.evaluation.replay import Evaluation
from fecam_cli.features.encoders import with_precision
from fecam_cli.records import INT8, Network, Task, digest
from fecam_cli.report.results import Coverage, Mistake, Result, Unknowns
from fecam_cli.run.answers import judge_for
from fecam_cli.run.class_names import refuse_other_spellings
from fecam_cli.run.context import Context
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.images import refuse_idle_columns
from fecam_cli.run.networks import LoadedEncoders
from fecam_cli.run.outputs import (
    Drawing,
    check_distances_file,
    forgotten_in,
    publish_evaluation,
    saving_distances,
)
from fecam_cli.run.stages.evaluate import header_to_score
from fecam_cli.settings import COLUMNS, Settings
from fecam_cli.store.checkpoint import CheckpointHeader
from fecam_cli.store.photo_index import PhotoIndex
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
    with collecting_warnings() as warnings:
        result, thumbnails = _score(context, encoders, folder, distances)
    result = with_warnings(result, warnings, forgotten_in(files))
    publish_evaluation(context, result, drawing, thumbnails=thumbnails)
    return result


def _score(
    context: Context, encoders: LoadedEncoders, folder: Path, distances: Path | None
) -> tuple[Result, Iterator[tuple[str, str]]]:
    """Return the result, and the pictures of its wrong answers."""
    files = context.files
    header = header_to_score(context)
    classifier = files.require_stats().classifier.with_formula(header.formula)
    network = with_precision(header.source.network, context.asked)
    listed = Samples.of(labelled_images(folder, "test", context.asked))
    refuse_other_spellings(listed.class_names, classifier.names, "let the names differ more")
    embedder = Embedder.of(context, encoders.exact(context, network), fills_cache=True)
    photos, features = embedder.samples(listed)
    checkpoint = files.backbone
    if checkpoint and checkpoint.weights != network.weights:
        checkpoint = None
    is_near_copy = _near_copies(classifier, files.index, photos, features)
    _warn_of_what_skews_the_score(classifier, checkpoint, photos, is_near_copy)
    if was_written_by_sort(folder):
        log.warning("these labels began as the classifier's own surest answers")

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
    fields["commands"] = [_command(context, folder)]
    with saving_distances(distances, names, photos) as watchers:
        watchers.append(note_answers)
        result = evaluation.score_classifier(classifier, backend, watchers, **fields)
    answers, confidence, is_novel, unknown = map(np.concatenate, zip(*blocks, strict=True))
    result = _with_details(result, names, photos, evaluation.truth, answers, confidence, unknown)
    result = _without_forgotten(result, forgotten_in(files))
    levels = sorted({*CONFIDENCE_LEVELS, judge.min_confidence})
    is_right, is_foreign = answers == evaluation.truth, evaluation.truth == len(names)
    coverage = [
        _coverage(level, ~is_novel & (confidence >= level), is_right, is_foreign)
        for level in levels
    ]
    result = replace(result, coverage=coverage, min_confidence=judge.min_confidence)
    return result, _thumbnails(result, photos, network)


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


def _near_copies(
    classifier: IncrementalClassifier, index: PhotoIndex, photos: Samples, features: Floats
) -> np.ndarray:
    """Return which photos look just like one that their class has learned, as far as is known."""
    found, space = np.zeros(len(photos), bool), classifier.space
    for name, rows in photos.by_class.items():
        if len(index) and name in classifier.appearances:
            learned = index.features[index.rows(classifier.summary(name).fingerprints)]
            points = on_sphere(features[rows], space), on_sphere(learned, space)
            found[rows] = are_near_copies(*points, classifier.centres.variance)
    return found


def _warn_of_what_skews_the_score(
    classifier: IncrementalClassifier,
    checkpoint: CheckpointHeader | None,
    photos: Samples,
    is_near_copy: np.ndarray,
) -> None:
    """Warn of photos that the classifier or its trained network knows, and of untaught classes."""
    learned = np.concatenate([each.fingerprints for each in classifier.summaries.values()])
    is_learned = np.isin(np.asarray(photos.fingerprints), learned)
    if checkpoint and checkpoint.images:
        is_learned |= were_trained_on(checkpoint.images, photos)
    if is_learned.any():
        log.warning(
            "the classifier learned from %d of these %d images, which flatters its accuracy",
            is_learned.sum(),
            len(photos),
        )
    if count := int((is_near_copy & ~is_learned).sum()):
        log.warning(
            "the classifier learned from near copies of %d of these %d images, such as the same "
            "photo saved again, which flatters its accuracy",
            count,
            len(photos),
        )
    if untaught := [name for name in photos.by_class if name not in classifier.appearances]:
        log.warning("the accuracy leaves out the classes that were not taught: %s", some(untaught))


def _command(context: Context, folder: Path) -> str:
    """Return the shell line that scores the same photos in the same way, with the same run."""
    flags = context.flags.only("answers", "checkpoint", "int8", "amp", "skip_broken", *COLUMNS)
    flags = flags.over(context.own_flags.only("classifier"))
    line = f"fecam evaluate {shlex.quote(str(folder.resolve()))} {flags.as_flags()}".rstrip()
    return f"{line} --report".encode(errors="backslashreplace").decode()


def _provenance(header: StatsHeader, network: Network, folder: Path, photos: Samples) -> dict:
    """Return the fields of a result that say which classifier scored which photos."""
    used = replace(Settings.recorded(header.settings), int8=network.is_int8 or None)
    source = replace(header.source, network=network)
    fingerprints = [f"{each:x}" for each in np.asarray(photos.fingerprints).tolist()]
    images = digest(fingerprints, INT8) if network.is_int8 else digest(fingerprints)
    return provenance.shared_fields(source, used.given(), "fit", {}) | {
        "identity": provenance.identity(header.source, header.identity, images),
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
    """Return the result with each class's accuracy, the wrong answers, and the counts of unknowns.

    `truth` and `answers` are positions in `names`; the truth of an untaught class lies beyond them.
    """
    is_taught = truth < len(names)
    unknowns = Unknowns(
        known_images=int(is_taught.sum()),
        refused=int(unknown[is_taught].sum()),
        foreign_images=int((~is_taught).sum()),
        caught=int(unknown[~is_taught].sum()),
    )

    def surest_first(is_chosen: np.ndarray) -> list[Mistake]:
        rows = np.flatnonzero(is_chosen)
        return [
            Mistake(
                path=photos.ids[row].decode(),
                label=photos.class_names[photos.labels[row]],
                predicted=names[answers[row]],
                confidence=float(confidence[row]),
                unknown=bool(unknown[row]),
            )
            for row in rows[np.argsort(-confidence[rows], kind="stable")]
        ]

    return replace(
        result,
        per_class=per_class(answers, truth, names),
        mistakes=surest_first(is_taught & (answers != truth)),
        untaught_answered=surest_first(~is_taught & ~unknown),
        right_but_unknown=surest_first((answers == truth) & unknown),
        unknowns=unknowns,
    )


def _without_forgotten(result: Result, is_forgotten: Callable[[str], bool]) -> Result:
    """Return the result with no photo of a forgotten class named. They still count as untaught."""
    kept = [each for each in result.untaught_answered if not is_forgotten(each.label)]
    return replace(result, untaught_answered=kept)


def _thumbnails(result: Result, photos: Samples, network: Network) -> Iterator[tuple[str, str]]:
    """Yield the path and picture of the first wrong answers. They are read only for a page."""
    from fecam_cli.report.gallery import SIDE, pictured_paths, thumbnail

    images = dict(zip(photos.ids_of(), photos.images_of(), strict=True))
    paths = pictured_paths(result)
    for path, image in zip(paths, fetched(images[path] for path in paths), strict=True):
        yield path, thumbnail(open_image(image, network.preprocessing.levels, side=SIDE))
