"""Stage 4: the accuracy after each fitted task."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fecam_cli.data.protocol import Listing
from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.family import derive
from fecam_cli.methods.formula import resolve
from fecam_cli.records import Task, digest
from fecam_cli.report.metrics import per_class
from fecam_cli.report.results import Published, Result
from fecam_cli.stages import outputs, provenance
from fecam_cli.stages.inputs import open_stats, open_store, stored_listing
from fecam_cli.stages.request import Request, differences
from fecam_cli.stages.trial import Trial, judge, replay, scoring_backend, warn_of_strangers
from fecam_cli.store.features import FeatureStore, store_exists
from fecam_cli.store.files import replacing, sole_writer
from fecam_cli.store.run import Run
from fecam_cli.store.stats import NO_IMAGES, StatsFile, StatsHeader

log = logging.getLogger(__name__)


def saved_result(run: Run) -> Result | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(run.results.read_bytes(), type=Result)
    return None


def _as_asked(request: Request, fitted: StatsHeader) -> StatsHeader:
    """Classifier flags replay another method from the stored moments."""
    typed = request.flags.only("classifier")
    given = request.chosen("classifier", earlier=fitted)
    formula = resolve(given, fitted.source.non_negative)[0]
    if not typed.given() or request.in_pipeline:
        if found := differences(fitted.formula.settings(), formula.settings()):
            log.info("Evaluating as fitted; `fecam fit --force` would change it (%s)", found[0])
        return fitted
    if not formula.can_use(fitted.space):
        raise FecamError(
            f"the stored moments do not serve {typed.as_flags()}: "
            f"take new ones with `fecam fit --force {typed.as_flags()}`"
        )
    return fitted.with_formula(given, formula)


def _matching_store(request: Request, header: StatsHeader) -> FeatureStore:
    folder = request.features(header)
    if header.features is None and not store_exists(folder):
        raise FecamError(
            "this classifier has no test split: give a folder of class folders, "
            "as in `fecam evaluate test-photos/`"
        )
    store = open_store(folder)
    if store.header.identity != header.features:
        raise FecamError(
            f"{request.run.stats} was fitted on other features ({header.source.describe()}) than "
            f"those in {folder} ({store.header.source.describe()}): run `fecam fit --force`"
        )
    return store


def _save_distances(path: Path, matrix: Floats, names: list[str], test: Listing) -> None:
    """Columns go in the order of the original labels; added classes follow."""
    place = {name: label for label, name in enumerate(test.class_names)}
    order = np.argsort([place.get(name, len(place)) for name in names], kind="stable")
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.save(file, matrix[:, order])
    log.info("Wrote %s", path)


def _published(request: Request, header: StatsHeader) -> Published | None:
    notes = ["classes were added or forgotten"] * header.edited
    notes += ["not all tasks are fitted"] * bool(header.pending)
    preset = request.settings.preset or header.settings.get("preset")
    return provenance.published(
        preset, header.source, header.settings, header.formula.method, header.formula, notes
    )


def _score(
    request: Request, stats: StatsFile, header: StatsHeader, trial: Trial, **about: Any
) -> tuple[Result, Floats]:
    formula, history = header.formula, stats.history()
    backend = scoring_backend(request.settings, trial.features, len(trial.names))
    stored = formula == stats.about.formula
    last = stats.classifier() if stored else derive(formula, history, backend)
    return judge(
        trial,
        replay(trial, formula, history, backend, last),
        method=formula.method,
        label=formula.method,
        description=formula.describe(),
        **about,
    )


def _on_test_split(
    request: Request, stats: StatsFile, store: FeatureStore, distances_file: Path | None
) -> Result:
    header, test = _as_asked(request, stats.about), stored_listing(store.test)
    identity = provenance.identity(header.source, header.identity, store.header.identity)
    saved = saved_result(request.run) if request.in_pipeline else None
    if saved and saved.identity == identity:
        return replace(saved, published=_published(request, header))

    warn_of_strangers(test, header.tasks + header.pending)
    about = provenance.about(header.source, header.settings, "fit", store.header.versions)
    # After `add` or `forget`, the settings alone no longer say how the classifier was made.
    about["commands"] = [] if header.edited else [*about["commands"], "fecam evaluate --report"]
    trial = Trial.of(header.tasks, test, store.test.features())
    result, matrix = _score(request, stats, header, trial, identity=identity, **about)
    if distances_file:
        _save_distances(distances_file, matrix, trial.names, test)
    return replace(result, published=_published(request, header))


def _on_photos(
    request: Request, stats: StatsFile, folder: Path, distances_file: Path | None
) -> Result:
    from fecam_cli.stages.photos import labelled_features

    header = _as_asked(request, stats.about)
    test, found = labelled_features(request, header.source.network, folder)
    learned = np.concatenate([NO_IMAGES, *stats.fingerprints.values()])
    if seen := int(np.isin(found.fingerprints, learned).sum()):
        log.warning("the classifier learned from %d of these %d images", seen, len(found.rows))
    trial = Trial.of([Task(classes=header.class_names)], test, found.features)
    warn_of_strangers(test, trial.tasks)
    about = provenance.about(header.source, header.settings, "fit", {})
    about |= {"commands": [], "dataset": folder.resolve().name}
    identity = provenance.identity(header.source, header.identity, digest(list(test.ids)))
    result, matrix = _score(request, stats, header, trial, identity=identity, **about)
    if distances_file:
        _save_distances(distances_file, matrix, trial.names, test)
    return replace(result, per_class=per_class(matrix.argmin(axis=1), trial.truth, trial.names))


def evaluate(
    request: Request,
    drawing: outputs.Drawing,
    distances_file: Path | None = None,
    photos: Path | None = None,
) -> Result:
    """On the test split after each task, or on a labelled folder with the last classifier."""
    run = request.run
    open_stats(run).close()  # fail before making a run directory that holds nothing
    with sole_writer(run.root), open_stats(run) as stats, ExitStack() as files:
        if photos:
            store, result = None, _on_photos(request, stats, photos, distances_file)
        else:
            store = files.enter_context(_matching_store(request, stats.about))
            result = _on_test_split(request, stats, store, distances_file)
        outputs.publish(run.results, outputs.to_json(result))
        title = f"{result.method} on {result.dataset}"
        outputs.draw(drawing, run.report, title, [result], store, stats.about.formula.power)
    return result
