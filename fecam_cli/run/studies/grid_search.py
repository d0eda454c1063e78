"""Scoring each combination of some settings on validation rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from fecam_cli import progress
from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.classifier.formula import Formula, Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import CannotFitError, FecamError, UsageError, some
from fecam_cli.evaluation.user_classifier import UserClassifier
from fecam_cli.evaluation.validation import ValidationRows, validation_rows
from fecam_cli.records import Task
from fecam_cli.run.protocol import learn_tasks
from fecam_cli.settings import Settings, flag, names_in, show
from fecam_cli.store.features import FeatureStore

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]  # the values to try for each setting
MOST_POINTS = 1000


@dataclass(frozen=True)
class GridPoint:
    settings: dict[str, Any]  # all that its method has
    accuracy: float | None
    error: str | None = None


def users_method(grid: Grid) -> str | None:
    """Return the name of the user's classifier that the grid is for, if it is for one."""
    names = [name for name in grid.get("method", ()) if ":" in str(name)]
    if names and len(grid["method"]) > 1:
        raise UsageError(f"{names[0]} has settings of its own", "tune it alone")
    return names[0] if names else None


def validation_of(store: FeatureStore, tasks: Sequence[Task], seed: int) -> ValidationRows:
    """Return the rows of these tasks on which to tune. It warns if they flatter any setting."""
    if len({name for task in tasks for name in task.classes}) < 2:
        remedy = "raise --init-cls, or give `fecam tune` --all-tasks"
        raise UsageError("one class cannot tell settings apart", remedy)
    rows, network = validation_rows(store, tasks, seed), store.header.source.network
    if network and network.file and network.adapted is not False and rows.held_out is not None:
        log.warning(
            "the backbone %s trained on these rows, which flatters little shrinkage: "
            "a validation split is better",
            "may have been" if network.has_unknown_training_data else "was",
        )
    return rows


def _combinations(grid: Grid) -> list[dict[str, Any]]:
    count = math.prod(map(len, grid.values()))
    if count > MOST_POINTS:
        cause = f"these lists make {count:,} combinations, above {MOST_POINTS:,}"
        raise UsageError(cause, "shorten them")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def formulas_in(grid: Grid, given: Settings, non_negative: bool) -> dict[Formula, Space]:
    """Return each different formula in the grid, with the space of its moments."""
    if unknown := grid.keys() - set(names_in("classifier")):
        cause = f"{some(sorted(unknown))} cannot be tuned"
        raise UsageError(cause, "name the classifier's settings")
    points = (Settings(**values) for values in _combinations(grid))
    return dict(resolve(point.over(given), non_negative) for point in points)


def _score_formulas(
    formulas: Mapping[Formula, Space],
    store: FeatureStore,
    tasks: Sequence[Task],
    rows: ValidationRows,
    device: str | None,
) -> Iterator[tuple[Formula, GridPoint]]:
    """Yield each formula with its score. The moments are measured once for each space."""
    by_space = defaultdict(list)
    for formula, space in formulas.items():
        by_space[space].append(formula)
    count, feature_dim = rows.features.shape
    backend = scoring_backend(device, count * len(formulas), len(set(rows.labels)), feature_dim)
    for space, same in by_space.items():
        empty = IncrementalClassifier(formula=same[0], space=space, feature_dim=feature_dim)
        unread = learn_tasks(empty, store.train, tasks, backend, {}, rows.held_out)
        measured = cache(unread.loaded)
        for formula in same:
            try:
                answers = measured().with_formula(formula).nearest(rows.features, backend)
            except CannotFitError as error:
                yield formula, GridPoint(formula.settings(), None, str(error))
            else:
                hits = answers == rows.labels
                yield formula, GridPoint(formula.settings(), 100 * float(hits.mean()))


def _score_users_method(
    settings: dict[str, Any],
    given: Settings,
    store: FeatureStore,
    tasks: Sequence[Task],
    rows: ValidationRows,
    seed: int,
) -> GridPoint:
    """Return the score of a user's classifier with these settings, among which is its name."""
    names = list(dict.fromkeys(name for task in tasks for name in task.classes))
    own = {key: value for key, value in settings.items() if key != "method"}
    source, train = store.header.source, store.train
    given = given.over(Settings(recipe=resolve(given, source.non_negative)[0].recipe))
    model = UserClassifier(settings["method"], own, given, source.width, len(names), seed)
    held_out = np.empty(0, int) if rows.held_out is None else rows.held_out
    try:
        for task in tasks:
            groups = [np.setdiff1d(train.samples.rows(task, n), held_out) for n in task.classes]
            labels = np.repeat(list(map(names.index, task.classes)), list(map(len, groups)))
            model.learn(np.concatenate([train.features(each) for each in groups]), labels)
        answers = np.array(names)[model.distances(rows.features, len(names)).argmin(axis=1)]
    except CannotFitError as error:
        return GridPoint(settings, None, str(error))
    return GridPoint(settings, 100 * float(np.mean(answers == rows.labels)))


def score_grid(
    grid: Grid,
    given: Settings,
    store: FeatureStore,
    tasks: Sequence[Task],
    rows: ValidationRows,
    seed: int,
) -> list[GridPoint]:
    """Return the score of each combination. `given` has the other settings, and the device."""
    if users_method(grid):
        combinations, points = _combinations(grid), []
        with progress.track("Tuning", len(combinations), "settings") as advance:
            for settings in combinations:
                points.append(_score_users_method(settings, given, store, tasks, rows, seed))
                advance(1)
        return points
    formulas, scored = formulas_in(grid, given, store.header.source.non_negative), {}
    with progress.track("Tuning", len(formulas), "settings") as advance:
        for formula, point in _score_formulas(formulas, store, tasks, rows, given.device):
            scored[formula] = point
            advance(1)
    return [scored[formula] for formula in formulas]


def best_point(points: Sequence[GridPoint], grid: Grid) -> GridPoint:
    """Return the most accurate point, or the middle one of several that tie."""
    scores = [point.accuracy for point in points if point.accuracy is not None]
    if not scores:
        raise FecamError(f"none of these settings can be fitted: {points[0].error}")
    highest = max(scores)
    tied = [point for point in points if point.accuracy == highest]
    best = tied[(len(tied) - 1) // 2]
    if len(tied) > 1:
        log.warning(
            "%d of the %d settings tie: these rows cannot tell them apart", len(tied), len(points)
        )
    for name in ("gamma1", "gamma2"):
        values, value = grid.get(name, ()), best.settings.get(name)
        if len(values) > 2 and len(tied) == 1 and value and value in (min(values), max(values)):
            log.warning(
                "the best %s, %s, ends its list: try values beyond it", flag(name), show(value)
            )
    return best
