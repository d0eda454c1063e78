"""Any number of classifiers on one feature store and one protocol."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli import machine, progress
from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.methods import method_named
from fecam_cli.data.leaks import LeakError
from fecam_cli.errors import FecamError
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.baselines import Baseline
from fecam_cli.evaluation.metrics import over_seeds
from fecam_cli.evaluation.replay import Evaluation, Ranking, warn_of_unlearned_classes
from fecam_cli.report.results import Result
from fecam_cli.run.outputs import Drawing, publish, to_json
from fecam_cli.run.plan import plan
from fecam_cli.run.protocol import choose_tasks, learn_tasks
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    store: FeatureStore
    evaluation: Evaluation
    given: Settings  # of the classifier and the machine
    settings: dict[str, Any]  # of the data and the tasks, resolved
    preset: str | None
    command: str
    refused: Collection[str]  # settings that the command would refuse as flags

    def _fields(self, classifier: dict[str, Any]) -> dict[str, Any]:
        """What a result says of itself."""
        header = self.store.header
        typed = self.settings | self.given.given("classifier")
        typed = {name: value for name, value in typed.items() if name not in self.refused}
        fields = provenance.shared_fields(header.source, typed, self.command, header.versions)
        recorded = Settings.recorded(self.settings | fields["settings"]).without("classifier")
        fields |= {"seed": recorded.seed, "settings": recorded.given() | classifier}
        return fields | {"identity": provenance.identity(header.source, "", header.identity)}

    def score_method(self, settings: Settings, label: str) -> Result:
        """The result of a method, with these settings over the given ones."""
        source, evaluation = self.store.header.source, self.evaluation
        formula, space = resolve(settings.over(self.given), source.non_negative)
        backend = evaluation.backend(self.given.device)
        began = time.perf_counter()
        empty = IncrementalClassifier(formula=formula, space=space, feature_dim=source.width)
        fitted = learn_tasks(empty, self.store.train, evaluation.tasks, backend, {}).in_memory(
            backend
        )
        fields = self._fields(formula.settings())
        result = evaluation.score_classifier(fitted, backend, label=label, **fields)
        kept: list[object] = [model() for model in fitted.models.values()]
        if method_named(formula.method).keeps_moments:
            kept += [summary.moments() for summary in fitted.summaries.values()]
        arrays = [fitted.shared(), *(value for each in kept for value in vars(each).values())]
        return replace(
            result,
            seconds=time.perf_counter() - began,
            stored_bytes=sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)),
            published=provenance.published(self.preset, source, self.settings, label, formula),
        )

    def score_baseline(self, name: str, make: Callable[[int, int, int], Baseline]) -> Result:
        source, evaluation, train = self.store.header.source, self.evaluation, self.store.train
        head = make(source.width, len(evaluation.columns), self.settings["seed"])
        began = time.perf_counter()

        def step(index: int) -> Ranking:
            task = evaluation.tasks[index]
            rows = [train.samples.rows(task, each) for each in task.classes]
            y = np.repeat([evaluation.columns[each] for each in task.classes], list(map(len, rows)))
            head.learn(np.concatenate([train.features(each) for each in rows]), y)
            return evaluation.rank(index, lambda x: head.distances(x, evaluation.known[index]))

        def rankings() -> Iterator[Ranking]:
            with progress.track(name, len(evaluation.tasks), "tasks") as advance:
                for index in range(len(evaluation.tasks)):
                    # On a thread, so that a signal need not wait for a solver written in C.
                    yield from machine.in_threads(step, [index], workers=1)
                    advance(1)

        fields = self._fields({"method": name})
        fields["bound"] |= head.bound
        return replace(
            evaluation.score(rankings(), method=name, label=name, **fields),
            seconds=time.perf_counter() - began,
            stored_bytes=head.stored_bytes(),
            published=provenance.published(self.preset, source, self.settings, name),
        )


def run_comparison(
    request: Request,
    words: list[str],
    seeds: Sequence[int],
    drawing: Drawing,
    score: Callable[[Comparison], list[Result]],
    unused: Collection[str] = (),
) -> list[Result]:
    """Score a comparison for each seed, and write the results.

    `words` begin the command line, and `unused` are the settings that no classifier in it has.
    """
    run, name = request.run, words[0]
    command = " ".join([*words, "--seeds", ",".join(map(str, seeds))] if seeds else words)
    request.refuse(["seed"] * bool(seeds), "--seeds takes its place: leave it out", zeros=True)
    with plan(request) as current:
        held, store = current.held, current.extract.require()
        drawing.check(held)
        old = None if current.fit.is_outdated else held.stats
        preset = request.settings.preset or (old.settings.get("preset") if old else None)
        given = request.resolve("classifier", "device", earlier=old).without("method")
        # Domains come in their natural order unless one is named, and seeds are to change it.
        asked = request.resolve("tasks", earlier=old).over(Settings.recorded(store.header.settings))
        by_domain = asked.scenario == "domain" and not asked.class_order
        shuffled = {"class_order": "shuffled"} if by_domain else {}
        requests = [request.with_flags(seed=seed, **shuffled) for seed in seeds] or [request]
        try:
            protocols = [choose_tasks(each, held, store, old) for each in requests]
        except LeakError as error:
            if not seeds:
                raise
            raise FecamError(
                "--seeds changes the base classes, and this backbone was trained on one set of "
                "them, so the results would leak: use a pretrained backbone, or train one with "
                "each --seed in a run directory of its own"
            ) from error
        if len(seeds) > 1 and all(tasks == protocols[0][0] for tasks, _ in protocols):
            log.warning("these seeds all give the same tasks: try --class-order shuffled")

        if len(seeds) > 1 and (network := store.header.source.network) and network.is_unknown:
            log.warning(
                "if %s was trained on one seed's base classes, the other seeds' results leak",
                network.file,
            )
        test = store.test.samples
        warn_of_unlearned_classes(test, protocols[0][0])
        rounds = [
            score(
                Comparison(
                    store,
                    Evaluation(tasks, test, store.test.features, store.header.source.width),
                    given,
                    settings.given(),
                    preset,
                    command,
                    {*unused, "seed"} if seeds else unused,
                )
            )
            for tasks, settings in protocols
        ]
        results = rounds[0]
        if seeds:
            results = [over_seeds(same) for same in zip(*rounds, strict=True)]
        page = drawing.draw(f"fecam {name} on {results[0].dataset}", results, store)
        with sole_writer(run.root):
            publish(
                run, {run.root / f"{name}.json": to_json(results), run.root / f"{name}.html": page}
            )
    return results
