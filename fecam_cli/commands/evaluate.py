"""`evaluate`: the accuracy after each fitted task, or on labelled images."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fecam_cli.classifier.backend import Floats, scoring_backend
from fecam_cli.classifier.confidence import calibrate
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.data.folders import class_name
from fecam_cli.data.samples import Samples
from fecam_cli.errors import some
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.metrics import per_class
from fecam_cli.evaluation.replay import Evaluation, warn_of_unlearned_classes
from fecam_cli.records import Network, Task, digest
from fecam_cli.report.results import Mistake, Result, Unknowns
from fecam_cli.run.networks import require
from fecam_cli.run.outputs import Drawing, publish, to_json
from fecam_cli.run.plan import Plan, plan_to_write
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.request import Request
from fecam_cli.settings import COLUMNS
from fecam_cli.store.files import replacing

log = logging.getLogger(__name__)


def _save_distances(path: Path, matrix: Floats, names: list[str], test: Samples) -> None:
    """Save the columns in the order of the original labels. Added classes follow."""
    place = {name: label for label, name in enumerate(test.class_names)}
    order = np.argsort([place.get(name, len(place)) for name in names], kind="stable")
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.save(file, matrix[:, order])
    log.info("Wrote %s", path)


def _on_test_split(plan: Plan, classifier: IncrementalClassifier) -> tuple[Result, Floats, Samples]:
    stage, store = plan.evaluate, plan.extract.require()
    header, test, features = stage.header, store.test.samples, store.test.features()
    warn_of_unlearned_classes(test, header.tasks + header.pending)
    fields = provenance.shared_fields(header.source, header.settings, "fit", store.header.versions)
    # After `add` or `forget`, the settings alone no longer say how the classifier was made.
    fields["commands"] = [] if header.edited else [*fields["commands"], "fecam evaluate --report"]
    fields |= {"identity": stage.identity, "published": stage.published}
    fields["pending_tasks"] = len(header.pending)
    backend = scoring_backend(plan.request.settings.device, features, len(classifier.names))
    return *Evaluation(header.tasks, test, features).score_classifier(
        classifier, backend, **fields
    ), test


def _on_images(
    plan: Plan, classifier: IncrementalClassifier, path: Path
) -> tuple[Result, Floats, Samples]:
    from fecam_cli.data.catalog import labelled_images
    from fecam_cli.features.embedding import embed_samples
    from fecam_cli.run.graphs import teaching_encoder

    header, settings = plan.evaluate.header, plan.request.settings
    listed = Samples.of(labelled_images(path, "test", settings))
    test, features = embed_samples(
        listed, teaching_encoder(plan.request, header.source.network), settings
    )
    fingerprints = np.asarray(test.fingerprints)
    learned = np.concatenate([each.fingerprints for each in classifier.summaries.values()])
    if seen := int(np.isin(fingerprints, learned).sum()):
        log.warning("the classifier learned from %d of these %d images", seen, len(test))
    evaluation = Evaluation([Task(classes=classifier.names)], test, features)

    fields = provenance.shared_fields(header.source, header.settings, "fit", {})
    images = digest([f"{fingerprint:x}" for fingerprint in fingerprints.tolist()])
    fields["identity"] = provenance.identity(header.source, header.identity, images)
    fields |= {"commands": [], "dataset": class_name(path.resolve().name)}
    backend = scoring_backend(settings.device, features, len(classifier.names))
    result, matrix = evaluation.score_classifier(classifier, backend, **fields)
    scores = per_class(matrix.argmin(axis=1), evaluation.truth, classifier.names)
    calibration = calibrate(classifier, classifier.distances).stricter(settings.strictness)
    unknown, known = calibration.strangeness(matrix) > 1, evaluation.truth < len(classifier.names)
    if foreign := [name for name in test.by_class if name not in classifier.appearances]:
        log.warning("the accuracy leaves out the classes that are never learned: %s", some(foreign))
    unknowns = Unknowns(
        known_images=int(known.sum()),
        refused=int(unknown[known].sum()),
        foreign_images=int((~known).sum()),
        caught=int(unknown[~known].sum()),
    )
    answers, confidence = matrix.argmin(axis=1), calibration.probabilities(matrix).max(axis=1)
    wrong = np.flatnonzero(known & (answers != evaluation.truth))
    mistakes = [
        Mistake(
            path=test.ids[row].decode(),
            label=test.class_names[test.labels[row]],
            predicted=classifier.names[answers[row]],
            confidence=float(confidence[row]),
            unknown=bool(unknown[row]),
        )
        for row in wrong[np.argsort(-confidence[wrong], kind="stable")]
    ]
    return replace(result, per_class=scores, mistakes=mistakes, unknowns=unknowns), matrix, test


def _thumbnails(result: Result, test: Samples, network: Network | None) -> Iterator[str]:
    """Pictures of the first mistakes, which are read only if a page is drawn."""
    from fecam_cli.data.containers import fetched
    from fecam_cli.data.images import open_image
    from fecam_cli.report.gallery import MOST_PICTURES, thumbnail

    images = dict(zip(test.ids_of(), test.images_of(), strict=True))
    for image in fetched(images[each.path] for each in result.mistakes[:MOST_PICTURES]):
        yield thumbnail(open_image(image, require(network).preprocessing.levels))


def evaluate(
    request: Request, drawing: Drawing, distances: Path | None = None, images: Path | None = None
) -> Result:
    """Score the test split after each task, or some labelled images with the last classifier."""
    run = request.run
    if images:
        request.refuse(["features", "preset"], "the images are scored instead: leave that out")
        request.check_columns([images])
    elif not request.in_pipeline:
        request.refuse(["checkpoint", "skip_broken", *COLUMNS], "no image is read: leave that out")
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
        result, classifier = saved, stats.classifier.with_formula(header.formula)
        if not (result and request.in_pipeline):
            scored = (
                _on_images(plan, classifier, images) if images else _on_test_split(plan, classifier)
            )
            result = scored[0]
            if images:
                thumbnails = _thumbnails(result, scored[2], header.source.network)
            if distances:
                _save_distances(distances, scored[1], classifier.names, scored[2])
        result = saved or result  # which may differ in the versions and paths that it names
        title, store = f"{result.method} on {result.dataset}", None if images else held.store
        page = drawing.draw(title, [result], store, stats.header.formula.power, thumbnails)
        publish(run, {run.results: None if saved else to_json(result), run.report: page})
    return result
