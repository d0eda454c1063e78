"""`evaluate`: the accuracy after each fitted task, or on labelled images."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import calibrate
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.folders import class_name
from fecam_cli.data.samples import Samples
from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.metrics import per_class
from fecam_cli.evaluation.replay import Evaluation, Watcher, warn_of_unlearned_classes
from fecam_cli.features.loading import require_network
from fecam_cli.records import INT8, Network, Task, digest
from fecam_cli.report.results import Mistake, Result, Unknowns
from fecam_cli.run.outputs import Drawing, publish, to_json
from fecam_cli.run.plan import Plan, plan_to_write
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.request import Request
from fecam_cli.settings import COLUMNS, Settings
from fecam_cli.store.files import replacing

log = logging.getLogger(__name__)


@contextmanager
def _saving_distances(
    path: Path | None, names: list[str], test: Samples
) -> Iterator[list[Watcher]]:
    """Write distances as they come, with the columns in the order of the original labels.

    Added classes follow.
    """
    if path is None:
        yield []
        return
    place = {name: label for label, name in enumerate(test.class_names)}
    order = np.argsort([place.get(name, len(place)) for name in names], kind="stable")
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(test), len(names))}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        yield [lambda piece: file.write(piece[:, order].astype("<f4").tobytes())]
    log.info("Wrote %s", path)


def _on_test_split(
    plan: Plan, classifier: IncrementalClassifier, distances: Path | None, last_only: bool
) -> Result:
    stage, store = plan.evaluate, plan.extract.require()
    header, test = stage.header, store.test.samples
    warn_of_unlearned_classes(test, header.tasks + header.pending)
    fields = provenance.shared_fields(header.source, header.settings, "fit", store.header.versions)
    # After `add` or `forget`, the settings alone no longer say how the classifier was made.
    fields["commands"] = [] if header.edited else [*fields["commands"], "fecam evaluate --report"]
    fields |= {"identity": stage.identity, "published": stage.published}
    fields["pending_tasks"] = len(header.pending)
    evaluation = Evaluation(header.tasks, test, store.test.features, classifier.feature_dim)
    backend = evaluation.backend(plan.request.settings.device)
    with _saving_distances(distances, classifier.names, test) as saving:
        return evaluation.score_classifier(classifier, backend, saving, last_only, **fields)


def _on_images(
    plan: Plan, classifier: IncrementalClassifier, path: Path, distances: Path | None
) -> tuple[Result, Samples]:
    from fecam_cli.data.catalog import labelled_images
    from fecam_cli.features.embedding import embed_samples
    from fecam_cli.features.encoders import exact_encoder, with_precision

    header, settings = plan.evaluate.header, plan.request.settings
    listed = Samples.of(labelled_images(path, "test", settings))
    source = replace(
        header.source, network=(network := with_precision(header.source.network, settings))
    )
    test, features = embed_samples(
        listed, exact_encoder(network, plan.request.places, plan.request.settings), settings
    )
    fingerprints = np.asarray(test.fingerprints)
    learned = np.concatenate([each.fingerprints for each in classifier.summaries.values()])
    if seen := int(np.isin(fingerprints, learned).sum()):
        log.warning("the classifier learned from %d of these %d images", seen, len(test))
    names = classifier.names
    evaluation = Evaluation([Task(classes=names)], test, features.__getitem__, features.shape[1])

    used = replace(Settings.recorded(header.settings), int8=network.is_int8 or None)
    fields = provenance.shared_fields(source, used.given(), "fit", {})
    images = digest([f"{each:x}" for each in fingerprints.tolist()], *[INT8] * network.is_int8)
    fields["identity"] = provenance.identity(header.source, header.identity, images)
    fields |= {"commands": [], "dataset": class_name(path.resolve().name)}
    calibration = calibrate(classifier, classifier.distances).stricter(settings.strictness)
    pieces = []

    def answer(piece: Floats) -> None:
        chances = calibration.probabilities(piece)
        pieces.append((piece.argmin(axis=1), chances.max(axis=1), calibration.novelty(piece) > 1))

    with _saving_distances(distances, names, test) as saving:
        backend = evaluation.backend(settings.device)
        result = evaluation.score_classifier(classifier, backend, [*saving, answer], **fields)
    answers, confidence, unknown = map(np.concatenate, zip(*pieces, strict=True))
    scores, known = per_class(answers, evaluation.truth, names), evaluation.truth < len(names)
    if foreign := [name for name in test.by_class if name not in classifier.appearances]:
        log.warning("the accuracy leaves out the classes that are never learned: %s", some(foreign))
    unknowns = Unknowns(
        known_images=int(known.sum()),
        refused=int(unknown[known].sum()),
        foreign_images=int((~known).sum()),
        caught=int(unknown[~known].sum()),
    )
    wrong = np.flatnonzero(known & (answers != evaluation.truth))
    mistakes = [
        Mistake(
            path=test.ids[row].decode(),
            label=test.class_names[test.labels[row]],
            predicted=names[answers[row]],
            confidence=float(confidence[row]),
            unknown=bool(unknown[row]),
        )
        for row in wrong[np.argsort(-confidence[wrong], kind="stable")]
    ]
    return replace(result, per_class=scores, mistakes=mistakes, unknowns=unknowns), test


def _thumbnails(result: Result, test: Samples, network: Network | None) -> Iterator[str]:
    """Pictures of the first mistakes, which are read only if a page is drawn."""
    from fecam_cli.data.containers import fetched
    from fecam_cli.data.images import open_image
    from fecam_cli.report.gallery import MOST_PICTURES, SIDE, thumbnail

    images = dict(zip(test.ids_of(), test.images_of(), strict=True))
    for image in fetched(images[each.path] for each in result.mistakes[:MOST_PICTURES]):
        yield thumbnail(open_image(image, require_network(network).preprocessing.levels, side=SIDE))


def evaluate(
    request: Request,
    drawing: Drawing,
    distances: Path | None = None,
    images: Path | None = None,
    last_only: bool = False,
) -> Result:
    """Score the test split after each task, or some labelled images with the last classifier."""
    run = request.run
    if images and last_only:
        raise UsageError("--last would have no effect, as images are scored at the last step only")
    if images:
        request.refuse(["features", "preset"], "the images are scored instead: leave that out")
        request.check_columns([images])
    elif not request.in_pipeline:
        request.refuse(["checkpoint", "skip_broken", *COLUMNS], "no image is read: leave that out")
        request.refuse(["int8"], "the stored features are scored: name a folder", zeros=True)
        request.refuse(["strictness"], "only a folder's images are called unknown", zeros=True)
    with plan_to_write(request, lambda blank: blank.held.require_stats()) as plan:
        held, stage = plan.held, plan.evaluate
        drawing.check(held)
        if distances:
            held.check_output(distances)
        header, stats = stage.header, held.require_stats()
        if not images:
            stage.check()
            drawing = replace(drawing, report=drawing.report or stage.has_outdated_report)
        if not (request.flags.given("classifier") or request.in_pipeline):
            for change in choose_formula(request, header, header.source.non_negative).changes[:1]:
                log.info("Evaluating as fitted, and not as %s has it (%s)", run.config, change)

        saved = None if images or request.redo else stage.current_result
        thumbnails: Iterable[str] = ()
        classifier = stats.classifier.with_formula(header.formula)
        if images:
            result, test = _on_images(plan, classifier, images, distances)
            thumbnails = _thumbnails(result, test, header.source.network)
        elif saved and request.in_pipeline:
            result = saved
        else:
            result = _on_test_split(plan, classifier, distances, last_only)
        if saved and not last_only:
            result = saved  # which may differ in the versions and paths that it names
        title, store = f"{result.method} on {result.dataset}", None if images else held.store
        page = drawing.draw(title, [saved or result], store, stats.header.formula.power, thumbnails)
        publish(run, {run.results: None if saved else to_json(result), run.report: page})
    return result
