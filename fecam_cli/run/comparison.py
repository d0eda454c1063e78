"""Scoring any number of classifiers on one feature store, for one class order or several."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fecam_cli import machine, progress
from fecam_cli.classifier import formula as formulas
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import method_named
from fecam_cli.command_settings import SEVERAL_SEEDS
from fecam_cli.data.leaks import LeakError
from fecam_cli.errors import FecamError
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.baselines import Baseline
from fecam_cli.evaluation.metrics import over_seeds
from fecam_cli.evaluation.replay import Evaluation, Ranking, warn_of_unlearned_classes
from fecam_cli.records import Task, digest
from fecam_cli.report.results import Result
from fecam_cli.run.config import Config, resolve
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing, publish, to_json
from fecam_cli.run.protocol import choose_tasks, learn_tasks
from fecam_cli.settings import Settings
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import remove, write_file
from fecam_cli.store.forgotten import read_forgotten
from fecam_cli.store.stats import StatsHeader
from fecam_cli.store.transaction import sole_writer
from fecam_cli.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One class order on one store, on which each classifier is scored."""

    store: FeatureStore
    evaluation: Evaluation
    given: Settings  # of the classifier and the device
    settings: dict[str, Any]  # of the data and the tasks, resolved
    preset: str | None
    command: str
    refused: Collection[str]  # the settings that the command would refuse as flags

    def _provenance(self, classifier: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that say how a result was made. `classifier` has its settings."""
        header = self.store.header
        to_type = self.settings | self.given.given("classifier")
        to_type = {name: value for name, value in to_type.items() if name not in self.refused}
        fields = provenance.shared_fields(header.source, to_type, self.command, header.versions)
        recorded = Settings.recorded(self.settings | fields["settings"]).without("classifier")
        return fields | {
            "seed": recorded.seed,
            "settings": recorded.given() | classifier,
            "identity": provenance.identity(header.source, "", header.identity),
        }

    def score_method(self, overrides: Settings, label: str) -> Result:
        """Return the result of one of fecam's methods, with `overrides` over the given ones."""
        source, evaluation = self.store.header.source, self.evaluation
        formula, space = formulas.resolve(overrides.over(self.given), source.non_negative)
        backend = evaluation.backend(self.given.device)
        began = time.perf_counter()
        empty = IncrementalClassifier(formula=formula, space=space, feature_dim=source.width)
        fitted = learn_tasks(empty, self.store.train, evaluation.tasks, backend, {})
        fitted = fitted.in_memory(backend)
        fields = self._provenance(formula.settings())
        return replace(
            evaluation.score_classifier(fitted, backend, label=label, **fields),
            seconds=time.perf_counter() - began,
            stored_bytes=_stored_bytes(fitted),
            published=provenance.published(self.preset, source, self.settings, label, formula),
        )

    def score_baseline(self, name: str, make: Callable[[int, int, int], Baseline]) -> Result:
        """Return the result of the baseline that `make(feature_dim, classes, seed)` gives."""
        source, evaluation, train = self.store.header.source, self.evaluation, self.store.train
        baseline = make(source.width, len(evaluation.columns), self.settings["seed"])
        began = time.perf_counter()

        def learn_and_rank(index: int) -> Ranking:
            """Teach the baseline one task, and return how it then ranks the test rows."""
            task, classes_seen = evaluation.tasks[index], evaluation.known[index]
            rows = [train.samples.rows(task, label) for label in task.classes]
            columns = [evaluation.columns[label] for label in task.classes]
            y = np.repeat(columns, list(map(len, rows)))
            baseline.learn(np.concatenate([train.features(each) for each in rows]), y)
            return evaluation.rank(index, lambda x: baseline.distances(x, classes_seen))

        def rankings() -> Iterator[Ranking]:
            with progress.track(name, len(evaluation.tasks), "tasks") as advance:
                for index in range(len(evaluation.tasks)):
                    # On a thread, so that a signal need not wait for a solver written in C.
                    yield from machine.in_threads(learn_and_rank, [index], workers=1)
                    advance(1)

        fields = self._provenance({"method": name})
        fields["bound"] |= baseline.bound
        return replace(
            evaluation.score(rankings(), method=name, label=name, **fields),
            seconds=time.perf_counter() - began,
            stored_bytes=baseline.stored_bytes(),
            published=provenance.published(self.preset, source, self.settings, name),
        )


def _stored_bytes(classifier: IncrementalClassifier) -> int:
    """Return the size of all that the classifier's method must keep between tasks."""
    records: list[object] = [model() for model in classifier.models.values()]
    if method_named(classifier.formula.method).keeps_moments:
        records += [summary.moments() for summary in classifier.summaries.values()]
    values = [classifier.shared(), *(value for each in records for value in vars(each).values())]
    return sum(value.nbytes for value in values if isinstance(value, np.ndarray))


@dataclass(frozen=True)
class Row:
    """One classifier of a comparison."""

    label: str
    score: Callable[[Comparison], Result]
    code: str = ""  # a digest of a user's own code, whose change outdates a kept result


def config_on_store(context: Context, flags: Settings) -> tuple[Config, StatsHeader | None]:
    """Return the settings for a study of the store, and the classifier that they follow.

    A classifier that was fitted on other features has no say.
    """
    files = context.files
    fitted = None if files.is_fitted_on_other_features else files.stats
    recorded = replace(files.recorded(context.asked), classifier=fitted)
    return resolve(flags, context.toml, recorded), fitted


def _protocols(
    context: Context, store: FeatureStore, seeds: Sequence[int]
) -> list[tuple[list[Task], Settings]]:
    """Return the tasks and their settings for each seed, or for the run's own if there are none."""
    config, fitted = config_on_store(context, context.flags)
    if not seeds:
        return [choose_tasks(config, context.files, store, fitted)]
    flags = context.flags
    if config.tasks.values.scenario == "domain" and not config.tasks.values.class_order:
        flags = replace(flags, class_order="shuffled")  # or the seeds would not change the order
    protocols = []
    try:
        for seed in seeds:
            config, _ = config_on_store(context, replace(flags, seed=seed))
            protocols.append(choose_tasks(config, context.files, store, fitted))
    except LeakError as error:
        raise FecamError(
            "--seeds changes the base classes, and this backbone was trained on one set of them, "
            "so the results would leak",
            "use a pretrained backbone, or train one with each --seed in another --run-dir",
        ) from error

    network = store.header.source.network
    if len(seeds) > 1 and all(tasks == protocols[0][0] for tasks, _ in protocols):
        log.warning("these seeds all give the same tasks: try --class-order shuffled")
    if len(seeds) > 1 and network and network.has_unknown_training_data:
        log.warning(
            "if %s was trained on one seed's base classes, the other seeds' results leak",
            network.file,
        )
    return protocols


def _file_of_row(context: Context, comparison: Comparison, row: Row) -> Path:
    """Return where a finished row is kept. Its name changes with all that decides the result."""
    inputs = [comparison.store.header.identity, comparison.evaluation.tasks, comparison.settings]
    choices = [comparison.given.given(), comparison.preset, comparison.command, row.label, row.code]
    name = digest(__version__, msgspec.to_builtins(inputs), choices)
    return context.directory.finished_rows / f"{name}.json"


def _check_nothing_was_forgotten(context: Context) -> None:
    """Raise an error if results would bring back a class that was forgotten since the start."""
    if read_forgotten(context.directory.forgotten).erased != context.files.forgotten.erased:
        raise FecamError("a class was forgotten meanwhile", "run the command again")


def _score_and_keep(
    context: Context, comparison: Comparison, row: Row, file: Path, place: str
) -> Result:
    """Return a row's result: from `file` if a stopped comparison left it there, else scored now."""
    if not context.rebuild:
        with suppress(OSError, msgspec.DecodeError):
            result = msgspec.json.decode(file.read_bytes(), type=Result)
            log.info("Keeping the finished %s (%s)", row.label, place)
            return result
    log.info("Scoring %s (%s)", row.label, place)
    result = row.score(comparison)
    with sole_writer(context.directory.root):
        _check_nothing_was_forgotten(context)
        write_file(file, to_json(result))
    return result


def run_comparison(
    context: Context,
    words: list[str],
    seeds: Sequence[int],
    drawing: Drawing,
    list_rows: Callable[[Comparison], list[Row]],
    unused: Collection[str] = (),
) -> list[Result]:
    """Score each row for each seed, and write the results. A stopped comparison is resumed.

    `words` begin its command line, and `unused` are the settings that none of its rows has.
    """
    files, directory, name = context.files, context.directory, words[0]
    if seeds:
        SEVERAL_SEEDS.refuse(context.own_flags)
        words, unused = [*words, "--seeds", ",".join(map(str, seeds))], {*unused, "seed"}
    store = files.require_store()
    drawing.check(files)
    config, fitted = config_on_store(context, context.flags)
    comparisons = [
        Comparison(
            store=store,
            evaluation=Evaluation(
                tasks, store.test.samples, store.test.features, store.header.source.width
            ),
            given=config.classifier.values.without("method").over(config.asked.only("device")),
            settings=settings.given(),
            preset=config.asked.preset or (fitted.settings.get("preset") if fitted else None),
            command=" ".join(words),
            refused=unused,
        )
        for tasks, settings in _protocols(context, store, seeds)
    ]
    warn_of_unlearned_classes(store.test.samples, comparisons[0].evaluation.tasks)

    rows, results_by_seed, row_files = list_rows(comparisons[0]), [], []
    for comparison in comparisons:
        results = []
        for row in rows:
            row_files.append(_file_of_row(context, comparison, row))
            place = f"{len(row_files)} of {len(rows) * len(comparisons)}"
            if seeds:
                place = f"seed {comparison.settings['seed']}, {place}"
            results.append(_score_and_keep(context, comparison, row, row_files[-1], place))
        results_by_seed.append(results)
    if seeds:
        results = [over_seeds(same_row) for same_row in zip(*results_by_seed, strict=True)]

    json_file, page_file = directory.root / f"{name}.json", directory.root / f"{name}.html"
    drawing = replace(drawing, report=drawing.report or page_file.exists())
    page = drawing.draw(f"fecam {name} on {results[0].dataset}", results, store)
    with sole_writer(directory.root):
        _check_nothing_was_forgotten(context)
        publish(context, {json_file: to_json(results), page_file: page})
        with suppress(OSError):  # the folder stays while another comparison has rows in it
            for file in row_files:
                remove(file)
            directory.finished_rows.rmdir()
    return results
