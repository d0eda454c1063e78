"""Any number of classifiers on one feature store and one protocol."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli import machine, progress
from fecam_cli.errors import FecamError
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.family import derive
from fecam_cli.methods.formula import resolve
from fecam_cli.methods.moments import History
from fecam_cli.records import Task
from fecam_cli.report.metrics import over_seeds
from fecam_cli.report.results import Result
from fecam_cli.settings import Settings
from fecam_cli.stages import outputs, provenance
from fecam_cli.stages.inputs import open_store, stored_listing
from fecam_cli.stages.leaks import LeakError
from fecam_cli.stages.measuring import Share, measure_shares, shares
from fecam_cli.stages.planning import plan
from fecam_cli.stages.request import Request
from fecam_cli.stages.trial import Trial, judge, replay, scoring_backend, warn_of_strangers
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import StatsHeader, read_stats_header

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bench:
    """One protocol on one store, for any number of classifiers."""

    request: Request
    store: FeatureStore
    trial: Trial
    shares: list[Share]
    settings: dict[str, Any]
    preset: str | None
    command: str

    def _about(self, classifier: dict[str, Any]) -> dict[str, Any]:
        header = self.store.header
        typed = self.settings | replace(self.request.settings, method=None).given("classifier")
        about = provenance.about(header.source, typed, self.command, header.versions)
        about["settings"] |= classifier
        return about | {"identity": provenance.identity(header.source, "", header.identity)}

    def family(self, settings: Settings, label: str, *, weigh: bool = False) -> Result:
        source = self.store.header.source
        formula, space = resolve(settings, source.non_negative)
        backend = scoring_backend(settings, self.trial.features, len(self.trial.names))
        began = time.perf_counter()
        measured = measure_shares(self.store.train, self.shares, space, backend)
        moments = {(each.task, each.name): each.moments for each in measured}
        tasks = [task.classes for task in self.trial.tasks]
        history = History(tasks, lambda task, name: moments[task, name], source.width)
        last = derive(formula, history, backend)
        last = replace(last, models=list(last.models))
        result, _ = judge(
            self.trial,
            replay(self.trial, formula, history, backend, last),
            method=formula.method,
            label=label,
            description=formula.describe(),
            **self._about(formula.settings()),
        )
        if not weigh:
            return result
        # Only a method that refits old classes has to keep their moments.
        kept = [last, *last.models, *(moments.values() if formula.method == "fecam-pooled" else ())]
        arrays = [value for each in kept for value in vars(each).values()]
        return replace(
            result,
            seconds=time.perf_counter() - began,
            stored_bytes=sum(array.nbytes for array in arrays if isinstance(array, np.ndarray)),
            published=provenance.published(self.preset, source, self.settings, label, formula),
        )

    def baseline(self, method: str) -> Result:
        from fecam_cli.methods.baselines import BASELINES  # scikit-learn is slow to import

        source, trial, began = self.store.header.source, self.trial, time.perf_counter()
        head = BASELINES[method](source.width, len(trial.names), self.settings["seed"])
        columns = {name: column for column, name in enumerate(trial.names)}

        def step(task: int) -> Floats:
            own = [(columns[name], rows) for index, name, rows in self.shares if index == task]
            x = np.concatenate([self.store.train.features(rows) for _, rows in own])
            head.learn(x, np.concatenate([np.full(len(rows), column) for column, rows in own]))
            return trial.at_step(task, head.distances)

        def matrices() -> Iterator[Floats]:
            with progress.track(method, len(trial.tasks), "tasks") as advance:
                for task in range(len(trial.tasks)):
                    # On a thread, so that a signal need not wait for a solver written in C.
                    yield from machine.in_threads(step, [task], workers=1)
                    advance(1)

        about = self._about({"method": method})
        about["bound"] |= head.bound
        return replace(
            judge(trial, matrices(), method=method, label=method, **about)[0],
            seconds=time.perf_counter() - began,
            stored_bytes=head.stored_bytes(),
            published=provenance.published(self.preset, source, self.settings, method),
        )


def _plans(
    request: Request, store: FeatureStore, earlier: StatsHeader | None, seeds: Sequence[int]
) -> list[tuple[list[Task], Settings]]:
    requests = [request.with_flags(seed=seed) for seed in seeds] or [request]
    try:
        plans = [plan(each, store, earlier) for each in requests]
    except LeakError as error:
        if not seeds:
            raise
        raise FecamError(
            "--seeds changes the base classes, and this backbone was trained on one set of them, "
            "so the results would leak: use a pretrained backbone, or one run directory with "
            "its own `fecam train-base --seed N` for each seed"
        ) from error
    if len(seeds) > 1 and all(tasks == plans[0][0] for tasks, _ in plans):
        log.warning("these seeds all give the same tasks: try --class-order shuffled")
    return plans


def study(
    request: Request,
    words: list[str],
    seeds: Sequence[int],
    drawing: outputs.Drawing,
    score: Callable[[Bench], list[Result]],
) -> list[Result]:
    """Score a bench for each seed, and write the results. `words` begin the command line."""
    run, name = request.run, words[0]
    command = " ".join([*words, "--seeds", ",".join(map(str, seeds))] if seeds else words)
    fitted = read_stats_header(run.stats)
    with open_store(request.features(fitted)) as store:
        earlier = fitted if fitted and fitted.features == store.header.identity else None
        preset = request.settings.preset or (earlier.settings.get("preset") if earlier else None)
        if earlier and earlier.formula.method == "fecam":  # its settings are the ones to compare
            request = request.with_flags(**request.chosen("classifier", earlier=earlier).given())
        plans = _plans(request, store, earlier, seeds)

        train, test = stored_listing(store.train), stored_listing(store.test)
        features, rounds = store.test.features(), []
        warn_of_strangers(test, plans[0][0])
        for tasks, settings in plans:
            trial, rows = Trial.of(tasks, test, features), shares(train, tasks)
            bench = Bench(request, store, trial, rows, settings.given(), preset, command)
            rounds.append(score(bench))
        results = rounds[0]
        if seeds:
            results = [over_seeds(same, seeds) for same in zip(*rounds, strict=True)]
        with sole_writer(run.root):
            outputs.publish(run.study(name, ".json"), outputs.to_json(results))
            title = f"fecam {name} on {results[0].dataset}"
            outputs.draw(drawing, run.study(name, ".html"), title, results, store)
    return results
