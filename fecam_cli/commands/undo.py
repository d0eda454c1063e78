"""`undo`: take back the last step that changed what was taught."""

import logging

from fecam_cli.errors import FecamError, some
from fecam_cli.run import history
from fecam_cli.run.contents import Contents
from fecam_cli.run.plan import Plan, plan_to_write
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


def _last_step(plan: Plan) -> history.HistoryStep:
    if step := history.last_step(plan.request.run):
        return step
    raise FecamError(
        f"there is nothing to undo in {plan.request.run.root}: only `add`, `remove`, `rename`, "
        "`combine`, and a forced step that drops added classes or a trained backbone, can be taken "
        "back, and `forget` ends that"
    )


def undo(request: Request) -> None:
    with plan_to_write(request, _last_step) as plan:
        step, stats = _last_step(plan), plan.held.stats
        added = stats.added if stats else {}
        since = [name for name, mark in added.items() if mark not in step.marks]
        if since and not request.force:
            raise FecamError(
                f"another program has taught {some(since)} since {step.description}, and that "
                "would go too: add --force to give it up"
            )
        with plan.held.changing() as change:
            history.take_back(request.run, change, step)
    log.info("Took back %s", step.description)
    with Contents(request) as now:
        if now.stats:
            log.info("The classifier is as it was before that: %s", now.stats.describe())
