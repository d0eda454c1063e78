"""`compare` and `ablate`: which classifiers go on the bench."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fecam_cli.errors import UsageError, some
from fecam_cli.methods.formula import resolve
from fecam_cli.presets import find_preset
from fecam_cli.report.results import Result
from fecam_cli.settings import BASELINES, METHODS, Settings
from fecam_cli.stages import provenance
from fecam_cli.stages.bench import Bench, study
from fecam_cli.stages.outputs import Drawing
from fecam_cli.stages.request import Request

log = logging.getLogger(__name__)

ALL_METHODS = METHODS + BASELINES
# The paper's rows: the covariance, then Tukey's transform, shrinkage and normalization.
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
_ABLATED_METHODS = {"identity": "ncm", "full": "fecam", "diagonal": "fecam-diagonal"}


def _compared(bench: Bench, methods: list[str]) -> list[Result]:
    if "deesil" in methods and min(len(task.classes) for task in bench.trial.tasks) < 2:
        if methods == ["deesil"]:
            raise UsageError("deesil needs at least 2 classes in every task: raise --increment")
        log.warning("leaving out deesil, which needs at least 2 classes in every task")
        methods = [method for method in methods if method != "deesil"]
    results = []
    for method in methods:
        log.info("Scoring %s", method)
        if method in BASELINES:
            results.append(bench.baseline(method))
        else:
            settings = replace(bench.request.settings, method=method)
            results.append(bench.family(settings, method, weigh=True))
    return results


def compare(
    request: Request, methods: Sequence[str], seeds: Sequence[int], drawing: Drawing
) -> list[Result]:
    """With no `methods`, all that the tasks allow."""
    if unknown := [method for method in methods if method not in ALL_METHODS]:
        raise UsageError(f"unknown methods {some(unknown)}: choose from {', '.join(ALL_METHODS)}")
    chosen = list(dict.fromkeys(methods or ALL_METHODS))
    words = ["compare", "--methods", ",".join(chosen)]
    return study(request, words, seeds, drawing, lambda bench: _compared(bench, chosen))


def _ablated(bench: Bench) -> list[Result]:
    source, settings = bench.store.header.source, bench.request.settings
    full = resolve(replace(settings, method="fecam"), source.non_negative)[0]
    usual = bench.preset is None or full == resolve(find_preset(bench.preset).settings, True)[0]
    if not source.non_negative:
        log.warning("leaving out the rows with Tukey's transform, as some features are negative")
    results = []
    for index, (matrix, tukey, shrinkage, normalization) in enumerate(ABLATION):
        if tukey and not source.non_negative:
            continue
        parts = {"Tukey": tukey, "shrinkage": shrinkage, "normalization": normalization}
        label = " + ".join([matrix, *(part for part, on in parts.items() if on)])
        row = Settings(
            method=_ABLATED_METHODS[matrix],
            tukey=str(0.5 if full.power is None else full.power) if tukey else "off",
            gamma1=None if shrinkage else 0,
            gamma2=None if shrinkage else 0,
            normalize=None if normalization else "none",
        )
        log.info("Scoring %s", label)
        paper = provenance.published_ablation(bench.preset, source, bench.settings, index, usual)
        results.append(replace(bench.family(row.over(settings), label), published=paper))
    return results


def ablate(request: Request, seeds: Sequence[int], drawing: Drawing) -> list[Result]:
    return study(request, ["ablate"], seeds, drawing, _ablated)
