"""`ablate`: the nine rows of the paper's ablation."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from fecam_cli.classifier.formula import resolve
from fecam_cli.evaluation.provenance import published_ablation
from fecam_cli.presets import find_preset
from fecam_cli.report.results import Result
from fecam_cli.run.comparison import Comparison, run_comparison
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

# The covariance, then Tukey's transform, shrinkage and normalization.
ROWS = (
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
_METHODS = {"identity": "ncm", "full": "fecam", "diagonal": "fecam-diagonal"}


def _score(comparison: Comparison) -> list[Result]:
    source, preset = comparison.store.header.source, comparison.preset
    full = resolve(comparison.given, source.non_negative)[0]
    usual = preset is None or full == resolve(find_preset(preset).settings, True)[0]
    if not source.non_negative:
        log.warning("leaving out the rows with Tukey's transform, as some features are negative")
    results = []
    for index, (matrix, tukey, shrinkage, normalization) in enumerate(ROWS):
        if tukey and not source.non_negative:
            continue
        parts = {"Tukey": tukey, "shrinkage": shrinkage, "normalization": normalization}
        label = " + ".join([matrix, *(part for part, on in parts.items() if on)])
        row = Settings(
            method=_METHODS[matrix],
            tukey=str(0.5 if full.power is None else full.power) if tukey else "off",
            gamma1=None if shrinkage else 0,
            gamma2=None if shrinkage else 0,
            normalize=None if normalization else "none",
        )
        log.info("Scoring %s", label)
        paper = published_ablation(preset, source, comparison.settings, index, usual)
        result = comparison.score_method(row, label)
        results.append(replace(result, published=paper, seconds=None, stored_bytes=None))
    return results


def ablate(request: Request, seeds: Sequence[int], drawing: Drawing) -> list[Result]:
    return run_comparison(request, ["ablate"], seeds, drawing, _score)
