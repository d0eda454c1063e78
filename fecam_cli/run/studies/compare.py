"""`compare`: from the rows that the user names to their results."""

import logging
import shlex
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

from fecam_cli.classifier.method import method_named
from fecam_cli.command_settings import FORMULA, NoEffect
from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation.baselines import baseline_named
from fecam_cli.evaluation.user_classifier import takes_classifier_settings
from fecam_cli.report.results import Result
from fecam_cli.row_syntax import BUILT_IN, RowRequest, parse_row
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import Row, run_comparison
from fecam_cli.run.studies.frozen_rows import FrozenRows
from fecam_cli.settings import BASELINES, LEARNERS, METHODS, Settings, names_in, spelling_hint
from fecam_cli.user_code import load_class

log = logging.getLogger(__name__)


def _requests(typed: Sequence[str]) -> list[RowRequest]:
    requests = list(map(parse_row, typed))
    if len({request.label for request in requests}) < len(requests):
        raise UsageError("two of the --methods have one label", "give each its own")
    unknown = [
        each.method for each in requests if each.method not in BUILT_IN and ":" not in each.method
    ]
    if unknown:
        raise UsageError(
            f"unknown methods {some(unknown)}",
            f"choose from {', '.join(BUILT_IN)}, or name a class of your own, or a function that "
            "makes one, as MODULE:NAME",
        )
    return requests


def _is_learner(request: RowRequest) -> bool:
    if request.method in BUILT_IN:
        return request.method in LEARNERS
    return hasattr(load_class(request.method), "FIRST_TASK")  # which spares importing torch


def _classifier_settings(request: RowRequest) -> Collection[str]:
    """Check a row on frozen features, and return the classifier's settings that it has."""
    name = request.method
    first_values = request.own | {key: values[0] for key, values in request.grid.items()}
    if name not in BUILT_IN:
        return (*FORMULA, "rank") if takes_classifier_settings(name, first_values) else ()
    ignored = method_named(name).ignores if name in METHODS else names_in("classifier")
    known = [key for key in (*FORMULA, "rank") if key not in ignored]
    for key in first_values:
        if key not in known:
            hint = spelling_hint(key, known, f"it has {', '.join(known) or 'none'}")
            raise UsageError(f"{name} has no setting '{key}'", hint)
        for value in request.grid.get(key, [first_values[key]]):
            Settings(**{key: value})
    return known


def _with_enough_classes(requests: list[RowRequest], order: ClassOrder) -> list[RowRequest]:
    """Return the rows less the baselines for which a task has too few classes."""
    fitting = []
    for request in requests:
        fewest = baseline_named(request.method).fewest_classes if request.method in BASELINES else 1
        need = f"needs at least {fewest} classes in every task"
        if fewest == 1 or fewest <= min(len(task.classes) for task in order.features[1]):
            fitting.append(request)
        elif len(requests) == 1:
            raise UsageError(f"{request.method} {need}", "raise --increment")
        else:
            log.warning("leaving out %s, which %s", request.method, need)
    return fitting


def _learner_row(order: ClassOrder, request: RowRequest, command: str) -> Row:
    from fecam_cli.run.studies.learner_rows import LearnerRow  # torch takes seconds to import

    return LearnerRow(order, request, command).row


def compare(
    context: Context, methods: Sequence[str], seeds: Sequence[int], drawing: Drawing
) -> list[Result]:
    """Return the result of each row. By default they are all the methods on frozen features."""
    typed = list(dict.fromkeys(methods or METHODS + BASELINES))
    requests = _requests(typed)
    learners = list(filter(_is_learner, requests))
    used = {key for each in requests if each not in learners for key in _classifier_settings(each)}
    if any(each.method == "fecam-drift" or ":" in each.method for each in learners):
        used |= set(FORMULA)
    unused = set(names_in("classifier")) - used
    reason = "none of these methods has that setting"
    NoEffect(unused, reason, even_if_off=True).refuse(context.own_flags)

    words = ["compare", "--methods", shlex.quote(",".join(typed))]
    if learners and context.asked.memory is not None:
        words += ["--memory", str(context.asked.memory)]
    if seeds:
        words, unused = [*words, "--seeds", ",".join(map(str, seeds))], {*unused, "seed"}
    command = " ".join(words)
    orders = ClassOrder.for_seeds(context, seeds, has_learners=bool(learners))

    def list_rows(order: ClassOrder) -> list[Callable[[], Row]]:
        # A learner's line makes its own features, so it alone can repeat all the rows.
        shared = order.config.classifier.values.without(*unused)
        shared = shared.over(context.asked.only("features"))
        whole_command = f"{command} {shared.as_flags()}".rstrip()
        if order is orders[0] and learners:
            if flags := order.schedule_of_runs_base.as_flags():
                log.info("Following the schedule of the run's base: %s", flags)
            for request in learners:  # so that a slip shows before any training
                _learner_row(order, request, whole_command)
        frozen = cache(partial(FrozenRows.of, order, command, unused))

        def row(request: RowRequest) -> Row:
            if request in learners:
                return _learner_row(order, request, whole_command)
            return frozen().row(request)

        return [partial(row, request) for request in _with_enough_classes(requests, order)]

    return run_comparison(context, "compare", orders, list_rows, drawing)
