"""`compare` and `ablate`: several classifiers on one feature store and one protocol."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fecam_cli import machine
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.methods.backend import Floats
from fecam_cli.methods.family import derive
from fecam_cli.methods.formula import resolve
from fecam_cli.methods.moments import History
from fecam_cli.presets import find_preset
from fecam_cli.report.metrics import over_seeds
from fecam_cli.report.results import Result
from fecam_cli.settings import BASELINES, METHODS, Settings
from fecam_cli.stages import outputs, provenance
from fecam_cli.stages.fit import Wanted, measure_rows, plan, rows_by_class
from fecam_cli.stages.inputs import open_store, stored_listing
from fecam_cli.stages.request import Request
from fecam_cli.stages.trial import Trial, judge, replay, scoring_backend, warn_of_strangers
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import sole_writer
from fecam_cli.store.stats import read_stats_header

log = logging.getLogger(__name__)

# The paper's rows: the covariance, then Tukey's transform, shrinkage and normalization.
ABLATION = (
    ("identity", False, False, False),
    ("identity", True, False, False),
    ("full", False, False, False),
    ("full", True, False, False),
    ("full", False, True, False),
    ("full", True, True, False),
    ("diagonal", True, True, False),
    ("full", False, True, True),
    ("full", True, True, True),
)
_ABLATED_METHODS = {"identity": "ncm", "full": "fecam", "diagonal": "fecam-diagonal"}


@dataclass(frozen=True)
class Bench:
    """One protocol on one store, for any number of classifiers."""

    request: Request
    store: FeatureStore
    trial: Trial
    rows: Wanted
    settings: dict[str, Any]
    preset: str | None
    command: str

    def _about(self, classifier: dict[str, Any]) -> dict[str, Any]:
        header = self.store.header
        typed = self.settings | replace(self.request.settings, method=None).given("classifier")
        about = provenance.about(header.source, typed, self.command, header.versions)
        about["settings"] |= classifier
        return about | {"identity": provenance.identity(header.source, "", header.identity)}

    def family(self, settings: Settings, label: str, weigh: bool = False) -> Result:
        source = self.store.header.source
        formula, space = resolve(settings, source.non_negative)
        backend = scoring_backend(settings, self.trial.features, len(self.trial.names))
        began = time.perf_counter()
        measured = measure_rows(self.store.train, self.rows, space, backend)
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
            own = [(columns[name], rows) for index, name, rows in self.rows if index == task]
            x = np.concatenate([self.store.train.features(rows) for _, rows in own])
            head.learn(x, np.concatenate([np.full(len(rows), column) for column, rows in own]))
            return trial.at_step(task, head.distances)

        def matrices() -> Iterator[Floats]:
            for task in range(len(trial.tasks)):
                # On a thread, so that a signal need not wait for a solver written in C.
                yield from machine.in_threads(step, [task], workers=1)

        about = self._about({"method": method})
        about["bound"] |= head.bound
        return replace(
            judge(trial, matrices(), method=method, label=method, **about)[0],
            seconds=time.perf_counter() - began,
            stored_bytes=head.stored_bytes(),
            published=provenance.published(self.preset, source, self.settings, method),
        )


def _study(
    request: Request,
    name: str,
    command: str,
    seeds: Sequence[int],
    drawing: outputs.Drawing,
    score: Callable[[Bench], list[Result]],
) -> list[Result]:
    run = request.run
    fitted = read_stats_header(run.stats)
    with open_store(request.features(fitted)) as store:
        source = store.header.source
        earlier = fitted if fitted and fitted.features == store.header.identity else None
        preset = request.settings.preset or (earlier.settings.get("preset") if earlier else None)
        if earlier and earlier.formula.method == "fecam":  # its settings are the ones to compare
            formula = replace(request.chosen("classifier", earlier=earlier), method=None)
            request = request.with_flags(**formula.given())
        requests = [request.with_flags(seed=seed) for seed in seeds] or [request]
        try:
            plans = [plan(each, store, earlier) for each in requests]
        except FecamError as error:
            if seeds and source.network and source.network.trained_on:
                raise FecamError(
                    "--seeds changes the base classes, and this backbone was trained on one set "
                    "of them, so the results would leak: use a pretrained backbone, or one run "
                    "directory with its own `fecam train-base --seed N` for each seed"
                ) from error
            raise
        if len(seeds) > 1 and all(tasks == plans[0][0] for tasks, _ in plans):
            log.warning("these seeds all give the same tasks: try --class-order shuffled")

        train, test = stored_listing(store.train), stored_listing(store.test)
        features, rounds = store.test.features(), []
        warn_of_strangers(test, plans[0][0])
        for tasks, settings in plans:
            trial, rows = Trial.of(tasks, test, features), rows_by_class(train, tasks)
            rounds.append(
                score(Bench(request, store, trial, rows, settings.given(), preset, command))
            )
        results = (
            [over_seeds(same, seeds) for same in zip(*rounds, strict=True)] if seeds else rounds[0]
        )
        with sole_writer(run.root):
            outputs.publish(run.study(name, ".json"), outputs.to_json(results))
            title = f"{'Ablation' if name == 'ablate' else 'Methods'} on {source.dataset}"
            outputs.draw(drawing, run.study(name, ".html"), title, results, store)
    return results


def _with_seeds(command: str, seeds: Sequence[int]) -> str:
    return f"{command} --seeds {','.join(map(str, seeds))}" if seeds else command


def compare(
    request: Request, methods: Sequence[str], seeds: Sequence[int], drawing: outputs.Drawing
) -> list[Result]:
    """With no `methods`, all that the tasks allow."""
    if unknown := [method for method in methods if method not in METHODS + BASELINES]:
        raise UsageError(
            f"unknown methods {some(unknown)}: choose from {', '.join(METHODS + BASELINES)}"
        )

    def score(bench: Bench) -> list[Result]:
        chosen = list(dict.fromkeys(methods or METHODS + BASELINES))
        if "deesil" in chosen and min(len(task.classes) for task in bench.trial.tasks) < 2:
            if chosen == ["deesil"]:
                raise UsageError("deesil needs at least 2 classes in every task: raise --increment")
            log.warning("leaving out deesil, which needs at least 2 classes in every task")
            chosen.remove("deesil")
        results = []
        for method in chosen:
            log.info("Scoring %s", method)
            if method in BASELINES:
                results.append(bench.baseline(method))
            else:
                results.append(
                    bench.family(replace(bench.request.settings, method=method), method, True)
                )
        return results

    command = f"compare --methods {','.join(methods)}" if methods else "compare"
    return _study(request, "compare", _with_seeds(command, seeds), seeds, drawing, score)


def ablate(request: Request, seeds: Sequence[int], drawing: outputs.Drawing) -> list[Result]:
    def score(bench: Bench) -> list[Result]:
        source = bench.store.header.source
        full = resolve(replace(bench.request.settings, method="fecam"), source.non_negative)[0]
        usual = bench.preset is None or full == resolve(find_preset(bench.preset).settings, True)[0]
        if not source.non_negative:
            log.warning("leaving out the rows with Tukey's transform, as features are negative")
        results = []
        for index, (matrix, tukey, shrinkage, normalization) in enumerate(ABLATION):
            if tukey and not source.non_negative:
                continue
            parts = {"Tukey": tukey, "shrinkage": shrinkage, "normalization": normalization}
            label = " + ".join([matrix, *(part for part, on in parts.items() if on)])
            row = Settings(
                method=_ABLATED_METHODS[matrix],
                tukey=str(0.5 if full.power is None else full.power) if tukey else "off",
                gamma1=None if shrinkage else 0,
                gamma2=None if shrinkage else 0,
                normalize=None if normalization else "none",
            )
            log.info("Scoring %s", label)
            paper = provenance.published_ablation(
                bench.preset, source, bench.settings, index, usual
            )
            results.append(
                replace(bench.family(row.over(bench.request.settings), label), published=paper)
            )
        return results

    return _study(request, "ablate", _with_seeds("ablate", seeds), seeds, drawing, score)
