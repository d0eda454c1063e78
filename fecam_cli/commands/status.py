"""`status`: print the plan, and what `undo` would take back."""

import logging
from dataclasses import dataclass

from fecam_cli.run import history
from fecam_cli.run.plan import plan, remedy
from fecam_cli.run.request import Request
from fecam_cli.run.stages import Stage
from fecam_cli.store.files import DamagedFileError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageStatus:
    state: str
    detail: str
    command: str | None


@dataclass(frozen=True)
class Status:
    run_dir: str
    stages: dict[str, StageStatus]
    classes: list[str]
    next: str | None
    undo: str | None


def _detail(stage: Stage) -> str:
    verdict = stage.verdict
    if stage.damage:
        return f"{stage.damage}: {remedy(stage.request, stage.damage)}"
    stuck = verdict.state not in ("current", "unused") and not stage.command
    parts = [stage.summary(), *verdict.reasons, stage.advice() if stuck else None]
    return "; ".join(filter(None, parts))


def _undo(request: Request) -> str | None:
    try:
        step = history.last_step(request.run)
    except DamagedFileError as error:
        log.warning("%s: %s", error, remedy(request, error))
        return None
    return step.description if step else None


def status(request: Request) -> Status:
    run = request.run

    def typed(command: str | None) -> str | None:
        return command and run.command_line(command)

    with plan(request) as current:
        stages = {
            each.name: StageStatus(
                each.verdict.state, run.addressed(_detail(each)), typed(each.command)
            )
            for each in current.stages
        }
        classes = current.held.stats.class_names if current.held.stats else []
        return Status(str(run.root), stages, classes, typed(current.next), _undo(request))
