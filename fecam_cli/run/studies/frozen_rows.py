"""The rows of classifiers on frozen features: fecam's methods, the baselines and users' own."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fecam_cli import machine, progress
from fecam_cli.classifier import formula as formulas
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.method import method_named
from fecam_cli.data.leaks import copies_of_training_images
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.baselines import Baseline, baseline_named
from fecam_cli.evaluation.replay import Evaluation, Ranking, warn_of_unlearned_classes
from fecam_cli.evaluation.sizes import stored_bytes
from fecam_cli.evaluation.summaries import summary_of
from fecam_cli.evaluation.user_classifier import UserClassifier, takes_classifier_settings
from fecam_cli.records import digest
from fecam_cli.report.results import Result
from fecam_cli.row_syntax import RowRequest, write_row
from fecam_cli.run.protocol import learn_tasks
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import Row, method_settings
from fecam_cli.run.studies.grid_search import best_point, score_grid, validation_of
from fecam_cli.settings import BASELINES, METHODS, Settings
from fecam_cli.store.features import FeatureStore
from fecam_cli.user_code import digest_of_source, load_class
from fecam_cli.version import __version__

log = logging.getLogger(__name__)


def _summary(name: str) -> str:
    """Return what the method of this name is, in a line."""
    if name in METHODS:
        return summary_of(method_named(name), is_built_in=True)
    if name in BASELINES:
        return summary_of(baseline_named(name), is_built_in=True)
    return summary_of(load_class(name), is_built_in=False)


@dataclass(frozen=True, kw_only=True)
class FrozenRows:
    """One class order on one store, on which each classifier is scored."""

    store: FeatureStore
    is_runs_store: bool
    evaluation: Evaluation
    given: Settings  # of the classifier and the device
    settings: dict[str, Any]  # of the data and the tasks, resolved
    preset: str | None
    command: str
    refused: Collection[str]  # the settings that the command would refuse as flags

    @staticmethod
    def of(order: ClassOrder, command: str, refused: Collection[str]) -> "FrozenRows":
        store, tasks, settings = order.features
        config, test = order.config, store.test
        warn_of_unlearned_classes(test.samples, tasks)
        return FrozenRows(
            store=store,
            is_runs_store=order.is_runs_store(store),
            evaluation=Evaluation(tasks, test.samples, test.features, store.header.source.width),
            given=config.classifier.values.without("method").over(config.asked.only("device")),
            settings=settings.given(),
            preset=order.preset,
            command=command,
            refused=refused,
        )

    def make_row(
        self, label: str, classifier: dict[str, Any], score: Callable[[], Result], code: str = ""
    ) -> Row:
        """Return the row of a classifier with these settings. `code` is a digest of a user's."""
        header, network = self.store.header, self.store.header.source.network
        to_type = self.settings | self.given.given("classifier")
        to_type = {name: value for name, value in to_type.items() if name not in self.refused}
        fields = provenance.shared_fields(header.source, to_type, self.command, header.versions)
        recorded = Settings.recorded(self.settings | fields["settings"]).without("classifier")
        identity = provenance.identity(header.source, "", header.identity)
        if network:
            identity["images"] = header.source.samples
        if code:
            identity["code"] = code
        if not self.is_runs_store:
            identity["base"] = self.store.folder.parent.name
        splits = self.store.train.samples, self.store.test.samples
        fields |= {
            "label": label,
            "seed": recorded.seed,
            "settings": recorded.given() | classifier,
            "identity": identity,
            "parameters": network.parameters if network else None,
            "copies": copies_of_training_images(*splits, self.evaluation.tasks),
        }
        tasks = [vars(task) for task in self.evaluation.tasks]
        inputs = header.identity, header.val_samples, tasks, self.given.given("classifier")
        return Row(fields, digest(__version__, *inputs, code), score)

    def formula_of(self, overrides: Settings) -> formulas.Formula:
        """Return the formula of one of fecam's methods, with `overrides` over the given ones."""
        non_negative = self.store.header.source.non_negative
        return formulas.resolve(overrides.over(self.given), non_negative)[0]

    def row(self, request: RowRequest) -> Row:
        """Return the row that the user asks for."""
        name, code, formula, given = request.method, "", None, self.given
        if name in METHODS:
            formula = self.formula_of(Settings(method=name, **request.own))
            fixed = {k: v for k, v in formula.settings().items() if k not in request.grid}
            settings = fixed | method_settings(request.grid)
        else:
            settings = {"method": name} | method_settings(request.own | request.grid)
        if name not in METHODS + BASELINES:
            kind = load_class(name)
            code = digest_of_source(kind)
            if takes_classifier_settings(name, request.own):
                settings = given.given("classifier") | settings
        row = self.make_row(request.label, settings, partial(self._score, request), code)
        notes = ["its settings were tuned"] if request.grid else []
        source = self.store.header.source
        published = provenance.published(self.preset, source, self.settings, name, formula, notes)
        row.fields["published"] = published
        row.fields["summary"] = _summary(name)
        row.fields["bound"] |= name in BASELINES and baseline_named(name).bound
        return row

    def _score(self, request: RowRequest) -> Result:
        name, tuned = request.method, self._tuned(request) if request.grid else {}
        own = request.own | tuned
        if name in METHODS:
            result = self.score_method(Settings(method=name, **own))
        elif name in BASELINES:
            result = self.score_baseline(name, baseline_named(name))
        else:
            given = self.given.over(Settings(recipe=self.formula_of(Settings()).recipe))
            result = self.score_baseline(name, partial(UserClassifier, name, own, given))
            result = replace(result, description=write_row(name, own))
        return replace(result, tuned=tuned)

    def _tuned(self, request: RowRequest) -> dict[str, Any]:
        """Return the best of the row's listed settings, on validation rows of the base task."""
        tasks, seed = self.evaluation.tasks[:1], self.settings["seed"]
        rows = validation_of(self.store, tasks, seed)
        fixed = {key: [value] for key, value in request.own.items()}
        grid = {"method": [request.method], **fixed, **request.grid}
        best = best_point(score_grid(grid, self.given, self.store, tasks, rows, seed), grid)
        tuned = {key: best.settings[key] for key in request.grid}
        log.info("The best on this order's base task is %s", write_row(request.method, tuned))
        return tuned

    def score_method(self, overrides: Settings) -> Result:
        """Return the result of one of fecam's methods, with `overrides` over the given ones."""
        source, evaluation = self.store.header.source, self.evaluation
        formula, space = formulas.resolve(overrides.over(self.given), source.non_negative)
        backend = evaluation.backend(self.given.device)
        began = time.perf_counter()
        empty = IncrementalClassifier(formula=formula, space=space, feature_dim=source.width)
        fitted = learn_tasks(empty, self.store.train, evaluation.tasks, backend, {})
        fitted = fitted.in_memory(backend)
        return replace(
            evaluation.score_classifier(fitted, backend),
            seconds=time.perf_counter() - began,
            stored_bytes=stored_bytes(fitted),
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

        return replace(
            evaluation.score(rankings(), method=name, label=name),
            seconds=time.perf_counter() - began,
            stored_bytes=baseline.stored_bytes(),
        )
