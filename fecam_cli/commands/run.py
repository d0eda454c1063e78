"""`run`: carry out the plan, stage by stage."""

from dataclasses import replace

from fecam_cli.commands.evaluate import evaluate
from fecam_cli.commands.extract import extract
from fecam_cli.commands.fit import fit
from fecam_cli.commands.train_base import train_base
from fecam_cli.features.encoders import check_int8
from fecam_cli.report.results import Result
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.plan import plan
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.request import Request
from fecam_cli.settings import names_in


def run(request: Request, drawing: Drawing) -> Result | None:
    """The result, or nothing where other shards are still at work: the last of them goes on."""
    request = replace(request, in_pipeline=True)
    with plan(request) as first:  # wrong flags are refused now, and not after hours of work
        drawing.check(first.held)
        choose_formula(request, first.held.stats, non_negative=True)
        if first.extract.is_unused:
            first.extract.check()
        if not (trains := first.train_base.wanted):
            request.refuse(names_in("training"), "this run trains no backbone: leave that out")
        elif first.train_base.verdict.state == "missing":
            first.extract.check_ahead()
        if trains and request.settings.int8:
            check_int8(request.settings)
    if trains:
        train_base(request)
    if not extract(request):
        return None
    fit(request)
    return evaluate(request, drawing)
