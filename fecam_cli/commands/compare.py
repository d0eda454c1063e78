"""`compare`: several methods and baselines on the same features and tasks."""

import logging
from collections.abc import Sequence
from functools import partial

from fecam_cli.classifier.methods import method_named
from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation.baselines import baseline_named
from fecam_cli.report.results import Result
from fecam_cli.run.comparison import Comparison, run_comparison
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.request import Request
from fecam_cli.settings import BASELINES, METHODS, Settings, names_in

log = logging.getLogger(__name__)


def _score(names: list[str], comparison: Comparison) -> list[Result]:
    smallest, results = min(len(task.classes) for task in comparison.evaluation.tasks), []
    for name in names:
        if name in BASELINES and (fewest := baseline_named(name).fewest_classes) > smallest:
            need = f"needs at least {fewest} classes in every task"
            if names == [name]:
                raise UsageError(f"{name} {need}: raise --increment")
            log.warning("leaving out %s, which %s", name, need)
            continue
        log.info("Scoring %s", name)
        if name in BASELINES:
            results.append(comparison.score_baseline(name))
        else:
            results.append(comparison.score_method(Settings(method=name), name))
    return results


def compare(
    request: Request, methods: Sequence[str], seeds: Sequence[int], drawing: Drawing
) -> list[Result]:
    """The result of each of the `methods`, or of all that the tasks allow."""
    known = METHODS + BASELINES
    if unknown := [name for name in methods if name not in known]:
        raise UsageError(f"unknown methods {some(unknown)}: choose from {', '.join(known)}")
    names = list(dict.fromkeys(methods or known))
    ignored = [method_named(name).ignores for name in names if name in METHODS]
    idle = set(names_in("classifier")).intersection(*ignored)
    request.refuse(idle, "none of these methods has that setting: leave it out", zeros=True)
    words = ["compare", "--methods", ",".join(names)]
    return run_comparison(request, words, seeds, drawing, partial(_score, names))
