"""Stage 4: the accuracy after each fitted task."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from fecam_cli.data.protocol import Listing
from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import Floats, choose_backend
from fecam_cli.methods.family import derive
from fecam_cli.methods.formula import resolve
from fecam_cli.methods.scoring import distances
from fecam_cli.records import Task, digest
from fecam_cli.report.results import Result
from fecam_cli.settings import Settings
from fecam_cli.stages import outputs, provenance
from fecam_cli.stages.inputs import open_stats, open_store, stored_listing
from fecam_cli.stages.request import Request, differences
from fecam_cli.stages.trial import Trial, judge, replay, warn_of_strangers
from fecam_cli.store.features import FeatureStore, store_exists
from fecam_cli.store.files import replacing, sole_writer
from fecam_cli.store.run import Run
from fecam_cli.store.stats import StatsHeader

log = logging.getLogger(__name__)


def saved_result(run: Run) -> Result | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(run.results.read_bytes(), type=Result)
    return None


def _as_asked(request: Request, fitted: StatsHeader) -> StatsHeader:
    """Classifier flags replay another method from the stored moments. Without any, it is as fitted."""
    typed = request.flags.only("classifier")
    if not typed.given() or request.in_pipeline:
        wanted = request.settings.only("classifier").over(Settings.recorded(fitted.given))
        formula = resolve(wanted, fitted.source.non_negative)[0]
        if found := differences(fitted.formula.settings(), formula.settings()):
            log.info("Evaluating as fitted; `fecam fit --force` would change it (%s)", found[0])
        return fitted
    given = typed.over(Settings(recipe=fitted.formula.recipe, merge=fitted.formula.merge))
    formula = resolve(given, fitted.source.non_negative)[0]
    if not formula.can_use(fitted.space):
        raise FecamError(
            f"the stored moments do not serve {typed.as_flags()}: "
            f"take new ones with `fecam fit --force {typed.as_flags()}`"
        )
    return fitted.with_formula(given, formula)


def _matching_store(request: Request, header: StatsHeader) -> FeatureStore:
    folder = request.features(header.settings)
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


def evaluate(
    request: Request,
    drawing: outputs.Drawing,
    distances_file: Path | None = None,
    photos: Path | None = None,
) -> Result:
    """On the test split after each task, or on a labelled folder with the last classifier."""
    run = request.run
    if not run.root.exists():
        open_stats(run)
    with sole_writer(run.root), open_stats(run) as stats, ExitStack() as files:
        header = _as_asked(request, stats.about)
        source, formula = header.source, header.formula
        preset = request.settings.preset or header.settings.get("preset")
        store = None if photos else files.enter_context(_matching_store(request, header))
        if store:
            test, features = stored_listing(store.test), store.test.features()
            tasks, features_id = header.tasks, store.header.identity
        else:
            from fecam_cli.stages.photos import labelled_features

            assert photos is not None
            test, features = labelled_features(request, source.network, photos)
            tasks, features_id = [Task(classes=header.class_names)], digest(list(test.ids))
        warn_of_strangers(test, tasks + header.pending)
        identity = provenance.identity(source, header.identity, features_id)
        about = provenance.about(
            source, header.settings, "fit", store.header.versions if store else {}
        )
        about["commands"].append("fecam evaluate --report")
        if photos or header.edited:  # the settings alone no longer say how it was made
            about |= {"commands": [], "dataset": photos.name if photos else source.dataset}

        trial = Trial.of(tasks, test, features)
        flops = features.size * source.width * len(trial.names)
        backend = choose_backend(request.settings.device, flops)
        last = stats.classifier() if formula == stats.about.formula else None
        if store:
            matrices = replay(trial, formula, stats.history(), backend, last)
        else:
            last = last or derive(formula, stats.history(), backend)
            matrices = iter([distances(last, features, len(trial.names), backend)])

        result = saved_result(run) if request.in_pipeline and not distances_file else None
        if result is None or result.identity != identity:
            names = {"method": formula.method, "label": formula.method}
            result, matrix = judge(trial, matrices, identity=identity, **names, **about)
            if distances_file:
                _save_distances(distances_file, matrix, trial.names, test)
        paper = provenance.published(
            preset if store else None,
            source,
            header.settings,
            formula.method,
            formula,
            header.edited,
        )
        if paper and header.pending:
            unfinished = [*paper.differences, "not all tasks are fitted"]
            paper = replace(paper, comparable=False, differences=unfinished)
        result = replace(result, description=formula.describe(), published=paper)
        outputs.publish(run.results, outputs.to_json(result))
        title = f"{formula.method} on {result.dataset}"
        outputs.draw(drawing, run.report, title, [result], store, formula.power)
    return result
