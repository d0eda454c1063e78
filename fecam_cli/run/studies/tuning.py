"""`tune`: choosing a classifier's settings, for one class order or for each of several."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fecam_cli.command_settings import SEVERAL_SEEDS
from fecam_cli.errors import UsageError, counted
from fecam_cli.evaluation.user_classifier import takes_classifier_settings
from fecam_cli.row_syntax import parse_row, write_row
from fecam_cli.run.context import Context
from fecam_cli.run.stages.state import command_line
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.grid_search import (
    Grid,
    GridPoint,
    best_point,
    formulas_in,
    score_grid,
    users_method,
    validation_of,
)
from fecam_cli.settings import LEARNERS, Settings, flag
from fecam_cli.wording import Wording, word_command

DEFAULT_GRID = {"gamma1": (0.3, 1.0, 3.0, 10.0, 30.0, 100.0), "gamma2": (0.0, 1.0, 3.0)}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """These fields are the keys of `tune --json`. With several seeds, each has its own best."""

    best: dict[str, Any] = field(default_factory=dict)
    accuracy: float | None = None  # of the best, on the validation rows
    flags: str = ""
    command: str  # uses them
    for_other_orders: str  # the command that tunes anew on each class order, and then scores it
    tuned: list[str]
    grid: list[GridPoint] = field(default_factory=list)
    validation: str  # which rows, in words
    seed: int | None = None
    per_seed: list["Tuning"] = field(default_factory=list)


def tune(
    context: Context, grid: Grid, seeds: Sequence[int], all_tasks: bool, wording: Wording
) -> Tuning:
    """Score each combination in the grid on validation rows of the base task, or of all tasks."""
    if seeds:
        SEVERAL_SEEDS.refuse(context.own_flags)
    context.files.require_store()
    per_seed = []
    for order in ClassOrder.for_seeds(context, seeds):
        with order:
            per_seed.append(
                _tune_order(order, _with_rows_settings(grid), seeds, all_tasks, wording)
            )
    first = per_seed[0]
    if not seeds:
        return first
    return Tuning(
        command=first.for_other_orders,
        for_other_orders=first.for_other_orders,
        tuned=first.tuned,
        validation=first.validation,
        per_seed=per_seed,
    )


def _with_rows_settings(grid: Grid) -> Grid:
    """Return the grid with the settings that its one method brings, as in `mine:Mine(a=[1,2])`."""
    if len(grid.get("method", ())) != 1:
        return grid
    request = parse_row(str(grid["method"][0]))
    if request.method in LEARNERS:
        raise UsageError(
            f"{request.method} cannot be tuned on the base task, as its settings act on later ones",
            "give `fecam compare` a row for each value",
        )
    own = {key: [value] for key, value in request.own.items()}
    return {**grid, "method": [request.method], **own, **request.grid}


def _tune_order(
    order: ClassOrder, grid: Grid, seeds: Sequence[int], all_tasks: bool, wording: Wording
) -> Tuning:
    context, (store, tasks, settings) = order.context, order.features
    given = order.config.classifier.values.over(order.config.asked.only("device"))
    grid = with_default_shrinkages(grid, given, store.header.source.non_negative)
    tasks, seed = tasks if all_tasks else tasks[:1], settings.seed_or_default
    rows = validation_of(store, tasks, seed)
    points = score_grid(grid, given, store, tasks, rows, seed)
    best = best_point(points, grid)

    others = context.own_flags.without("device")
    method = str(best.settings["method"])
    chosen = {name: best.settings[name] for name in grid if name in best.settings}
    lists = {name: list(grid[name]) if len(grid[name]) > 1 else chosen[name] for name in chosen}
    lists.pop("method", None)
    each_order = ",".join(map(str, seeds or (1, 2, 3)))
    comparing = f"compare --methods {shlex.quote(write_row(method, lists))} --seeds {each_order}"
    if users_method(grid):
        del chosen["method"]
        flags = f"--methods {shlex.quote(write_row(method, chosen))}"
        command = command_line(f"compare {flags}", others)
    else:
        flags = Settings(**chosen).as_flags()
        fit = "fit --force" if context.files.stats else "fit"
        command = command_line(fit, Settings(**chosen).over(others))
    classes = len({name for task in tasks for name in task.classes})
    where = "of the validation split" if rows.held_out is None else "held out of the training split"
    scope = f"in the {classes} classes of {'all tasks' if all_tasks else 'the base task'}"
    return Tuning(
        best=best.settings,
        accuracy=best.accuracy,
        flags=flags,
        command=word_command(command, wording),
        for_other_orders=word_command(command_line(comparing, others.without("seed")), wording),
        tuned=[name for name in grid if name != "method" or not users_method(grid)],
        grid=points,
        validation=f"{counted(len(rows.labels), 'row')} {where}, {scope}",
        seed=seed,
    )


def with_default_shrinkages(grid: Grid, given: Settings, non_negative: bool) -> Grid:
    """Return the grid, with the default shrinkages if it leaves no choice."""
    has_choice = any(len(values) > 1 for values in grid.values())
    name = users_method(grid)
    if name:
        first = {key: values[0] for key, values in grid.items() if key != "method"}
        if not (takes_classifier_settings(name, first) or has_choice):
            raise UsageError(
                f"no setting of {name} has a list of values",
                f"give one, as in --method '{name}(alpha=[0.1,1,10])'",
            )
        return grid if has_choice else {**DEFAULT_GRID, **grid}
    formulas = formulas_in(grid, given, non_negative)
    used = {name for formula in formulas for name in formula.settings()}
    methods = " or ".join(dict.fromkeys(formula.method for formula in formulas))
    if idle := [name for name in grid if name not in used]:
        raise UsageError(
            f"{flag(idle[0])} would have no effect, as the method is {methods}",
            "leave it out, or add --method fecam",
        )
    if has_choice:
        return grid
    if "gamma1" not in used:
        raise UsageError(
            f"{methods} has no shrinkage to tune",
            f"give a list such as --tukey 0.5,off or --method fecam,{methods}",
        )
    return {name: values for name, values in DEFAULT_GRID.items() if name in used} | dict(grid)
