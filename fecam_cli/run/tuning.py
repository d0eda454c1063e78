"""`tune`: scoring a grid of the classifier's settings on validation rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from fecam_cli import progress
from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.classifier.formula import Formula, Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import CannotFitError, FecamError, UsageError, counted, some
from fecam_cli.evaluation.validation import ValidationRows, validation_rows
from fecam_cli.records import Network, Task
from fecam_cli.run.comparison import config_on_store
from fecam_cli.run.context import Context
from fecam_cli.run.protocol import choose_tasks, learn_tasks
from fecam_cli.run.stages.state import command_line
from fecam_cli.settings import Settings, flag, names_in, show
from fecam_cli.store.features import FeatureStore
from fecam_cli.wording import Wording, word_command

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]  # the values to try for each setting
DEFAULT_GRID = {"gamma1": (0.3, 1.0, 3.0, 10.0, 30.0, 100.0), "gamma2": (0.0, 1.0, 3.0)}
MOST_POINTS = 1000


@dataclass(frozen=True)
class GridPoint:
    settings: dict[str, Any]  # all that its method has
    accuracy: float | None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """These fields are the keys of `tune --json`."""

    best: dict[str, Any]
    accuracy: float | None  # of the best, on the validation rows
    flags: str
    command: str  # fits with them
    tuned: list[str]
    grid: list[GridPoint]
    validation: str  # which rows, in words


def tune(context: Context, grid: Grid, all_tasks: bool, wording: Wording) -> Tuning:
    """Score each combination in the grid on validation rows of the base task, or of all tasks."""
    store = context.files.require_store()
    config, fitted = config_on_store(context, context.flags)
    given, non_negative = config.classifier.values, store.header.source.non_negative
    grid = with_default_shrinkages(grid, given, non_negative)
    formulas = formulas_in(grid, given, non_negative)
    tasks, settings = choose_tasks(config, context.files, store, fitted)
    tasks = tasks if all_tasks else tasks[:1]
    classes = len({name for task in tasks for name in task.classes})
    if classes < 2:
        remedy = "raise --init-cls, or add --all-tasks"
        raise UsageError("one class cannot tell settings apart", remedy)
    rows = validation_rows(store, tasks, settings.seed_or_default)
    _warn_if_trained_on(store.header.source.network, rows)

    scored = {}
    with progress.track("Tuning", len(formulas), "settings") as advance:
        for formula, point in score_grid(formulas, store, tasks, rows, config.asked.device):
            scored[formula] = point
            advance(1)
    points = [scored[formula] for formula in formulas]
    best = best_point(points, grid)
    chosen = Settings(**{name: value for name, value in best.settings.items() if name in grid})
    fit = "fit --force" if context.files.stats else "fit"
    command = command_line(fit, chosen.over(context.own_flags.without("device")))
    where = "of the validation split" if rows.held_out is None else "held out of the training split"
    scope = f"in the {classes} classes of {'all tasks' if all_tasks else 'the base task'}"
    return Tuning(
        best=best.settings,
        accuracy=best.accuracy,
        flags=chosen.as_flags(),
        command=word_command(command, wording),
        tuned=list(grid),
        grid=points,
        validation=f"{counted(len(rows.labels), 'row')} {where}, {scope}",
    )


def _warn_if_trained_on(network: Network | None, rows: ValidationRows) -> None:
    """Warn if the rows are training rows, on which the backbone was or may have been trained."""
    if network and network.file and network.adapted is not False and rows.held_out is not None:
        log.warning(
            "the backbone %s trained on these rows, which flatters little shrinkage: "
            "a validation split is better",
            "may have been" if network.has_unknown_training_data else "was",
        )


def formulas_in(grid: Grid, given: Settings, non_negative: bool) -> dict[Formula, Space]:
    """Return each different formula in the grid, with the space of its moments."""
    if unknown := grid.keys() - set(names_in("classifier")):
        cause = f"{some(sorted(unknown))} cannot be tuned"
        raise UsageError(cause, "name the classifier's settings")
    count = math.prod(map(len, grid.values()))
    if count > MOST_POINTS:
        cause = f"these lists make {count:,} combinations, above {MOST_POINTS:,}"
        raise UsageError(cause, "shorten them")
    combinations = product(*grid.values())
    points = (Settings(**dict(zip(grid, values, strict=True))) for values in combinations)
    return dict(resolve(point.over(given), non_negative) for point in points)


def with_default_shrinkages(grid: Grid, given: Settings, non_negative: bool) -> Grid:
    """Return the grid, with the default shrinkages if it leaves no choice."""
    formulas = formulas_in(grid, given, non_negative)
    used = {name for formula in formulas for name in formula.settings()}
    methods = " or ".join(dict.fromkeys(formula.method for formula in formulas))
    if idle := [name for name in grid if name not in used]:
        raise UsageError(
            f"{flag(idle[0])} would have no effect, as the method is {methods}",
            "leave it out, or add --method fecam",
        )
    if any(len(values) > 1 for values in grid.values()):
        return grid
    if "gamma1" not in used:
        raise UsageError(
            f"{methods} has no shrinkage to tune",
            f"give a list such as --tukey 0.5,off or --method fecam,{methods}",
        )
    return {name: values for name, values in DEFAULT_GRID.items() if name in used} | dict(grid)


def score_grid(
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
