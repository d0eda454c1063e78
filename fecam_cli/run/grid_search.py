"""Scoring a grid of the classifier's settings on validation rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.classifier.formula import Formula, Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.evaluation.validation import ValidationRows
from fecam_cli.records import Task
from fecam_cli.run.protocol import learn_tasks
from fecam_cli.settings import Settings, flag, show
from fecam_cli.store.features import FeatureStore

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]  # the values to try for each setting
DEFAULT_GRID = {"gamma1": (0.3, 1.0, 3.0, 10.0, 30.0, 100.0), "gamma2": (0.0, 1.0, 3.0)}
MOST_POINTS = 1000


@dataclass(frozen=True)
class GridPoint:
    settings: dict[str, Any]  # all that its method has
    accuracy: float | None
    error: str | None = None


def formulas_in(grid: Grid, given: Settings, non_negative: bool) -> dict[Formula, Space]:
    """Each different formula in the grid, with the space of its moments."""
    if (count := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise UsageError(
            f"these lists make {count:,} combinations, above {MOST_POINTS:,}: shorten them"
        )
    points = (
        Settings(**dict(zip(grid, values, strict=True))) for values in product(*grid.values())
    )
    return dict(resolve(point.over(given), non_negative) for point in points)


def completed(grid: Grid, given: Settings, non_negative: bool) -> Grid:
    """The grid, with the default shrinkages if it leaves no choice. Each setting must matter."""
    formulas = formulas_in(grid, given, non_negative)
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


def score_grid(
    formulas: Mapping[Formula, Space],
    store: FeatureStore,
    tasks: Sequence[Task],
    rows: ValidationRows,
    device: str | None,
) -> Iterator[tuple[Formula, GridPoint]]:
    """Score each formula. Those that share a space share one measuring of the moments."""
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
            except FecamError as error:
                if type(error) is not FecamError:  # a damaged file is no fault of the settings
                    raise
                yield formula, GridPoint(formula.settings(), None, str(error))
            else:
                hits = answers == rows.labels
                yield formula, GridPoint(formula.settings(), 100 * float(hits.mean()))


def best_point(points: Sequence[GridPoint], grid: Grid) -> GridPoint:
    """The best point; of several, the one in their middle."""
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
