"""`ablate`: FeCAM with each of its parts turned off, as in the paper."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fecam_cli.classifier.formula import resolve
from fecam_cli.evaluation.provenance import published_ablation
from fecam_cli.presets import find_preset
from fecam_cli.report.results import Result
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.studies.class_order import ClassOrder
from fecam_cli.run.studies.comparison import Row, run_comparison
from fecam_cli.run.studies.frozen_rows import FrozenRows
from fecam_cli.settings import Settings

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
_SUMMARY_OF_COVARIANCE = {
    "identity": "Euclidean distance.",
    "full": "Each class's whole covariance.",
    "diagonal": "Each class's variances alone.",
}


def ablate(context: Context, seeds: Sequence[int], drawing: Drawing) -> list[Result]:
    """Return the result of each row of the paper's ablation."""
    command = f"ablate --seeds {','.join(map(str, seeds))}" if seeds else "ablate"
    orders = ClassOrder.for_seeds(context, seeds)

    def list_rows(order: ClassOrder) -> list[Callable[[], Row]]:
        """Return the rows. Those with Tukey's transform need non-negative features."""
        frozen = FrozenRows.of(order, command, refused=["seed"] if seeds else [])
        non_negative = frozen.store.header.source.non_negative
        if not non_negative and order is orders[0]:
            log.warning(
                "leaving out the rows with Tukey's transform, as some features are negative"
            )
        possible = [k for k, (_, tukey, _, _) in enumerate(ABLATION) if non_negative or not tukey]
        return [partial(_row, frozen, index) for index in possible]

    return run_comparison(context, "ablate", orders, list_rows, drawing)


def _row(frozen: FrozenRows, index: int) -> Row:
    """Return one row: the given classifier, with the parts that it turns off."""
    covariance, tukey, shrinkage, normalization = ABLATION[index]
    parts = {"Tukey": tukey, "shrinkage": shrinkage, "normalization": normalization}
    label = " + ".join([covariance, *(part for part, is_on in parts.items() if is_on)])
    full, preset = frozen.formula_of(Settings()), frozen.preset
    power = 0.5 if full.power is None else full.power
    settings = Settings(
        method=_METHOD_OF_COVARIANCE[covariance],
        tukey=str(power) if tukey else "off",
        gamma1=None if shrinkage else 0,
        gamma2=None if shrinkage else 0,
        normalize=None if normalization else "none",
    )

    def score() -> Result:
        return replace(frozen.score_method(settings), seconds=None, stored_bytes=None)

    row = frozen.make_row(label, frozen.formula_of(settings).settings(), score)
    is_the_papers = preset is None or full == resolve(find_preset(preset).settings, True)[0]
    source = frozen.store.header.source
    published = published_ablation(preset, source, frozen.settings, index, is_the_papers)
    summary = _SUMMARY_OF_COVARIANCE[covariance]
    return replace(row, fields=row.fields | {"published": published, "summary": summary})
