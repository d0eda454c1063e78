"""`tune`: choose the classifier's settings on validation rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from fecam_cli import progress
from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.classifier.formula import Formula, Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import FecamError, UsageError, counted
from fecam_cli.evaluation.validation import Validation, validation_rows
from fecam_cli.records import Task
from fecam_cli.run.plan import plan
from fecam_cli.run.protocol import choose_tasks, learn_tasks
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings, flag, show
from fecam_cli.store.features import FeatureStore

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]  # the values to try for each setting
DEFAULT_GRID = {"gamma1": (0.3, 1.0, 3.0, 10.0, 30.0, 100.0), "gamma2": (0.0, 1.0, 3.0)}
MOST_TRIALS = 1000


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]  # all that its method has
    accuracy: float | None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    best: dict[str, Any]
    accuracy: float | None  # of the best, on the validation rows
    flags: str
    command: str  # fits with them
    tuned: list[str]
    grid: list[Trial]
    validation: str  # which rows, in words


def _formulas(grid: Grid, given: Settings, non_negative: bool) -> dict[Formula, Space]:
    """Each different formula in the grid, with the space of its moments."""
    if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise UsageError(f"these lists make {count:,} trials, above {MOST_TRIALS:,}: shorten them")
    points = (
        Settings(**dict(zip(grid, values, strict=True))) for values in product(*grid.values())
    )
    return dict(resolve(point.over(given), non_negative) for point in points)


def _completed(grid: Grid, given: Settings, non_negative: bool) -> Grid:
    """The grid, with the default shrinkages if it leaves no choice. Each setting must matter."""
    formulas = _formulas(grid, given, non_negative)
    used = {name for formula in formulas for name in formula.settings()}
    methods = " or ".join(dict.fromkeys(formula.method for formula in formulas))
    if idle := [name for name in grid if name not in used]:
        raise UsageError(
            f"{flag(idle[0])} would have no effect, as the method is {methods}: "
            "leave it out, or add --method fecam"
        )
    if any(len(values) > 1 for values in grid.values()):
        return grid
    if "gamma1" not in used:
        raise UsageError(
            f"{methods} has no shrinkage to tune: "
            f"give a list such as --tukey 0.5,off or --method fecam,{methods}"
        )
    return {name: values for name, values in DEFAULT_GRID.items() if name in used} | dict(grid)


def _trials(
    formulas: Mapping[Formula, Space],
    store: FeatureStore,
    tasks: Sequence[Task],
    rows: Validation,
    device: str | None,
) -> Iterator[tuple[Formula, Trial]]:
    """Score each formula. Those that share a space share one measuring of the moments."""
    by_space = defaultdict(list)
    for formula, space in formulas.items():
        by_space[space].append(formula)
    backend = scoring_backend(device, rows.features, len(set(rows.labels)) * len(formulas))
    for space, same in by_space.items():
        empty = IncrementalClassifier(
            formula=same[0], space=space, feature_dim=store.header.source.width
        )
        unread = learn_tasks(empty, store.train, tasks, backend, {}, rows.held_out)
        measured = cache(unread.loaded)
        for formula in same:
            try:
                distances = measured().with_formula(formula).distances(rows.features, backend)
            except FecamError as error:
                if type(error) is not FecamError:  # a damaged file is no fault of the settings
                    raise
                yield formula, Trial(formula.settings(), None, str(error))
            else:
                hits = np.array(unread.names)[distances.argmin(axis=1)] == rows.labels
                yield formula, Trial(formula.settings(), 100 * float(hits.mean()))


def _choose(trials: Sequence[Trial], grid: Grid) -> Trial:
    """The best trial; of several, the one in their middle."""
    scores = [trial.accuracy for trial in trials if trial.accuracy is not None]
    if not scores:
        raise FecamError(f"none of these settings can be fitted: {trials[0].error}")
    tied = [trial for trial in trials if trial.accuracy == max(scores)]
    best = tied[(len(tied) - 1) // 2]
    if tied[1:]:
        log.warning(
            "%d of the %d settings tie: these rows cannot tell them apart", len(tied), len(trials)
        )
    for name in ("gamma1", "gamma2"):
        values, value = grid.get(name, ()), best.settings.get(name)
        if len(values) > 2 and not tied[1:] and value and value in (min(values), max(values)):
            log.warning(
                "the best %s, %s, ends its list: try values beyond it", flag(name), show(value)
            )
    return best


def tune(request: Request, grid: Grid, all_tasks: bool) -> Tuning:
    with plan(request) as current:
        held, store = current.held, current.extract.require()
        source, old = store.header.source, None if current.fit.is_outdated else held.stats
        given = request.resolve("classifier", earlier=old)
        grid = _completed(grid, given, source.non_negative)
        formulas = _formulas(grid, given, source.non_negative)
        tasks, settings = choose_tasks(request, held, store, old)
        tasks = tasks if all_tasks else tasks[:1]
        if (classes := len({name for task in tasks for name in task.classes})) < 2:
            raise UsageError(
                "one class cannot tell settings apart: raise --init-cls, or add --all-tasks"
            )
        rows = validation_rows(store, tasks, settings.seed_or_default)
        if source.network and source.network.trained_on and rows.held_out is not None:
            log.warning(
                "the backbone was trained on these rows, which flatters little shrinkage: "
                "a validation split is better"
            )
        scored = {}
        with progress.track("Tuning", len(formulas), "settings") as advance:
            for formula, trial in _trials(formulas, store, tasks, rows, request.settings.device):
                scored[formula] = trial
                advance(1)

    trials = [scored[formula] for formula in formulas]
    best = _choose(trials, grid)
    chosen = Settings(**{name: value for name, value in best.settings.items() if name in grid})
    fit = chosen.over(replace(request.flags, device=None)).as_flags()
    return Tuning(
        best=best.settings,
        accuracy=best.accuracy,
        flags=chosen.as_flags(),
        command=request.run.addressed(f"`fecam fit{' --force' * bool(held.stats)} {fit}`")[1:-1],
        tuned=list(grid),
        grid=trials,
        validation=f"{counted(len(rows.labels), 'row')} "
        + ("of the validation split" if rows.held_out is None else "held out of the training split")
        + f", in the {classes} classes of {'all tasks' if all_tasks else 'the base task'}",
    )
