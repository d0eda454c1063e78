"""`undo`: take back the last step that changed what was taught."""

import logging

from fecam_cli.errors import FecamError, some
from fecam_cli.run.contents import Contents
from fecam_cli.run.history import HistoryStep
from fecam_cli.run.plan import Plan, plan_to_write
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


def undo(request: Request, redo: bool = False) -> None:
    def last_step(plan: Plan) -> HistoryStep:
        history = plan.held.history
        if step := (history.undone if redo else history.done).top():
            return step
        raise FecamError(f"there is nothing to {'redo' if redo else 'undo'} in {request.run.root}")

    with plan_to_write(request, last_step) as plan:
        step, stats, history = last_step(plan), plan.held.stats, plan.held.history
        added = stats.added if stats else {}
        since = [name for name, mark in added.items() if mark not in step.marks]
        if since and not request.force:
            raise FecamError(
                f"another program has taught {some(since)} since {step.description}, and that "
                "would go too: add --force to give it up"
            )
        source, target = (history.undone, history.done) if redo else (history.done, history.undone)
        with plan.held.changing() as change:
            source.move_top_to(target, change)
    if redo:
        log.info("Brought back %s", step.description)
    else:
        log.info("Took back %s. `fecam redo` brings it back", step.description)
    with Contents(request) as now:
        if now.stats:
            log.info("The classifier is now: %s", now.stats.describe())
