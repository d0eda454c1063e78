"""`tune`: choose the classifier's settings on validation rows."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from fecam_cli import progress
from fecam_cli.errors import UsageError, counted
from fecam_cli.evaluation.validation import validation_rows
from fecam_cli.run.grid_search import (
    Grid,
    GridPoint,
    best_point,
    completed,
    formulas_in,
    score_grid,
)
from fecam_cli.run.plan import plan
from fecam_cli.run.protocol import choose_tasks
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    best: dict[str, Any]
    accuracy: float | None  # of the best, on the validation rows
    flags: str
    command: str  # fits with them
    tuned: list[str]
    grid: list[GridPoint]
    validation: str  # which rows, in words


def tune(request: Request, grid: Grid, all_tasks: bool) -> Tuning:
    with plan(request) as current:
        held, store = current.held, current.extract.require()
        source, old = store.header.source, None if current.fit.is_outdated else held.stats
        given = request.resolve("classifier", earlier=old)
        grid = completed(grid, given, source.non_negative)
        formulas = formulas_in(grid, given, source.non_negative)
        tasks, settings = choose_tasks(request, held, store, old)
        tasks = tasks if all_tasks else tasks[:1]
        if (classes := len({name for task in tasks for name in task.classes})) < 2:
            raise UsageError(
                "one class cannot tell settings apart: raise --init-cls, or add --all-tasks"
            )
        rows = validation_rows(store, tasks, settings.seed_or_default)
        network = source.network
        if network and network.file and network.adapted is not False and rows.held_out is not None:
            log.warning(
                "the backbone %s trained on these rows, which flatters little shrinkage: "
                "a validation split is better",
                "may have been" if network.is_unknown else "was",
            )
        scored = {}
        with progress.track("Tuning", len(formulas), "settings") as advance:
            for formula, point in score_grid(formulas, store, tasks, rows, request.settings.device):
                scored[formula] = point
                advance(1)

    points = [scored[formula] for formula in formulas]
    best = best_point(points, grid)
    chosen = Settings(**{name: value for name, value in best.settings.items() if name in grid})
    fit = chosen.over(replace(request.flags, device=None)).as_flags()
    force = " --force" if held.stats else ""
    origin = (
        "of the validation split" if rows.held_out is None else "held out of the training split"
    )
    scope = f"in the {classes} classes of {'all tasks' if all_tasks else 'the base task'}"
    return Tuning(
        best=best.settings,
        accuracy=best.accuracy,
        flags=chosen.as_flags(),
        command=request.run.command_line(f"fecam fit{force} {fit}"),
        tuned=list(grid),
        grid=points,
        validation=f"{counted(len(rows.labels), 'row')} {origin}, {scope}",
    )
