"""`forget`: remove classes from the classifier, and every trace of them from the run."""

from collections.abc import Sequence

from fecam_cli.run import forgetting
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request


def forget(request: Request, names: Sequence[str]) -> None:
    with plan_to_write(request, lambda blank: blank.held.require_stats()) as plan:
        forgetting.forget(plan.held, names, request.settings.device)
