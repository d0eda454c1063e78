"""The rows of `compare` and of `ablate`."""

import hashlib
import inspect
import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fecam_cli.classifier.formula import resolve
from fecam_cli.classifier.method import method_named
from fecam_cli.command_settings import NoEffect
from fecam_cli.errors import UsageError, some
from fecam_cli.evaluation.baselines import baseline_named
from fecam_cli.evaluation.provenance import published_ablation
from fecam_cli.evaluation.user_classifier import UserClassifier, load_class
from fecam_cli.presets import find_preset
from fecam_cli.report.results import Result
from fecam_cli.run.comparison import Comparison, Row, run_comparison
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing
from fecam_cli.settings import BASELINES, METHODS, Settings, names_in

log = logging.getLogger(__name__)

# The paper's ablation: the covariance, then Tukey's transform, shrinkage and normalization.
ABLATION = (
    ("identity", False, False, False),
    ("identity", True, False, False),
    ("full", False, False, False),
    ("full", True, False, False),
    ("full", False, True, False),
    ("full", True, True, False),
    ("diagonal", True, True, False),
    ("full", False, True, True),
    ("full", True, True, True),
)
_METHOD_OF_COVARIANCE = {"identity": "ncm", "full": "fecam", "diagonal": "fecam-diagonal"}


def compare(
    context: Context, methods: Sequence[str], seeds: Sequence[int], drawing: Drawing
) -> list[Result]:
    """Return the result of each method, or of all that the tasks allow. LABEL=NAME renames one."""
    known = METHODS + BASELINES
    typed = list(dict.fromkeys(methods or known))
    names_by_label = {each.partition("=")[0]: each.split("=", 1)[-1] for each in typed}
    names = set(names_by_label.values())
    if len(names_by_label) < len(typed):
        raise UsageError("two of the --methods have one label", "give each its own")
    if unknown := [n for n in names_by_label.values() if n not in known and ":" not in n]:
        raise UsageError(
            f"unknown methods {some(unknown)}",
            f"choose from {', '.join(known)}, or name a class of your own, or a function that "
            "makes one, as MODULE:NAME",
        )
    ignored = [method_named(name).ignores for name in names.intersection(METHODS)]
    unused = set(names_in("classifier")).intersection(*ignored)
    reason = "none of these methods has that setting"
    NoEffect(unused, reason, even_if_off=True).refuse(context.own_flags)
    # Users' classes are loaded now, so that a slip shows before any work.
    code = {name: _digest_of_source(load_class(name)) for name in names.difference(known)}
    words = ["compare", "--methods", shlex.quote(",".join(typed))]
    list_rows = partial(_method_rows, names_by_label, code)
    return run_comparison(context, words, seeds, drawing, list_rows, unused)


def _digest_of_source(kind: object) -> str:
    """Return a digest of the file that defines a class or a function, if it has one."""
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""


def _method_rows(
    names_by_label: Mapping[str, str], code: Mapping[str, str], comparison: Comparison
) -> list[Row]:
    """Return a row for each method, less the baselines for which a task has too few classes."""
    smallest_task = min(len(task.classes) for task in comparison.evaluation.tasks)
    rows = []
    for label, name in names_by_label.items():
        fewest = baseline_named(name).fewest_classes if name in BASELINES else 1
        need = f"needs at least {fewest} classes in every task"
        if fewest <= smallest_task:
            rows.append(Row(label, partial(_score_method, name, label), code.get(name, "")))
        elif len(names_by_label) == 1:
            raise UsageError(f"{name} {need}", "raise --increment")
        else:
            log.warning("leaving out %s, which %s", name, need)
    return rows


def _score_method(name: str, label: str, comparison: Comparison) -> Result:
    if name in METHODS:
        result = comparison.score_method(Settings(method=name), name)
    elif name in BASELINES:
        result = comparison.score_baseline(name, baseline_named(name))
    else:
        result = comparison.score_baseline(name, partial(UserClassifier, name))
    return replace(result, label=label)


def ablate(context: Context, seeds: Sequence[int], drawing: Drawing) -> list[Result]:
    """Return the result of each row of the paper's ablation."""
    return run_comparison(context, ["ablate"], seeds, drawing, _ablation_rows)


def _ablation_rows(comparison: Comparison) -> list[Row]:
    """Return the rows of the ablation. Those with Tukey's transform need non-negative features."""
    non_negative = comparison.store.header.source.non_negative
    if not non_negative:
        log.warning("leaving out the rows with Tukey's transform, as some features are negative")
    rows = []
    for index, (covariance, tukey, shrinkage, normalization) in enumerate(ABLATION):
        parts = {"Tukey": tukey, "shrinkage": shrinkage, "normalization": normalization}
        label = " + ".join([covariance, *(part for part, is_on in parts.items() if is_on)])
        if non_negative or not tukey:
            rows.append(Row(label, partial(_score_ablation, index, label)))
    return rows


def _score_ablation(index: int, label: str, comparison: Comparison) -> Result:
    """Return the result of one row: the given classifier, with the parts that it turns off."""
    source, preset = comparison.store.header.source, comparison.preset
    covariance, tukey, shrinkage, normalization = ABLATION[index]
    full, _ = resolve(comparison.given, source.non_negative)
    power = 0.5 if full.power is None else full.power
    settings = Settings(
        method=_METHOD_OF_COVARIANCE[covariance],
        tukey=str(power) if tukey else "off",
        gamma1=None if shrinkage else 0,
        gamma2=None if shrinkage else 0,
        normalize=None if normalization else "none",
    )
    is_the_papers = preset is None or full == resolve(find_preset(preset).settings, True)[0]
    published = published_ablation(preset, source, comparison.settings, index, is_the_papers)
    result = comparison.score_method(settings, label)
    return replace(result, published=published, seconds=None, stored_bytes=None)
