"""`compare`: several methods and baselines on the same features and tasks."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from fecam_cli.classifier.methods import method_named
from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation.baselines import baseline_named
from fecam_cli.evaluation.user_classifier import UserClassifier, load_class
from fecam_cli.report.results import Result
from fecam_cli.run.comparison import Comparison, run_comparison
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.request import Request
from fecam_cli.settings import BASELINES, METHODS, Settings, names_in

log = logging.getLogger(__name__)


def _score(entries: Mapping[str, str], comparison: Comparison) -> list[Result]:
    smallest, results = min(len(task.classes) for task in comparison.evaluation.tasks), []
    for label, name in entries.items():
        if name in BASELINES and (fewest := baseline_named(name).fewest_classes) > smallest:
            need = f"needs at least {fewest} classes in every task"
            if len(entries) == 1:
                raise UsageError(f"{name} {need}: raise --increment")
            log.warning("leaving out %s, which %s", name, need)
            continue
        log.info("Scoring %s", label)
        if name in METHODS:
            result = comparison.score_method(Settings(method=name), name)
        else:
            make = baseline_named(name) if name in BASELINES else partial(UserClassifier, name)
            result = comparison.score_baseline(name, make)
        results.append(replace(result, label=label))
    return results


def compare(
    request: Request, methods: Sequence[str], seeds: Sequence[int], drawing: Drawing
) -> list[Result]:
    """The result of each method, or of all that the tasks allow. LABEL=NAME renames one."""
    known = METHODS + BASELINES
    typed = list(dict.fromkeys(methods or known))
    entries = {each.partition("=")[0]: each.split("=", 1)[-1] for each in typed}
    if len(entries) < len(typed):
        raise UsageError("two of the --methods have one label: give each its own")
    if unknown := [name for name in entries.values() if name not in known and ":" not in name]:
        raise UsageError(
            f"unknown methods {some(unknown)}: choose from {', '.join(known)}, "
            "or name a class of your own, or a function that makes one, as MODULE:NAME"
        )
    ignored = [method_named(name).ignores for name in entries.values() if name in METHODS]
    idle = set(names_in("classifier")).intersection(*ignored)
    request.refuse(idle, "none of these methods has that setting: leave it out", zeros=True)
    for name in set(entries.values()).difference(known):
        load_class(name)  # so that a slip shows before any work
    words = ["compare", "--methods", shlex.quote(",".join(typed))]
    return run_comparison(request, words, seeds, drawing, partial(_score, entries), idle)
