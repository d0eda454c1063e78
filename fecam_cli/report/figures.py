"""The figures of a run, and their encoding as files."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure

from fecam_cli.errors import UsageError, some
from fecam_cli.report.accuracy_plots import accuracy_curves, task_matrix
from fecam_cli.report.analyses import Analyses
from fecam_cli.report.feature_plots import singular_values, tsne_maps
from fecam_cli.report.results import Result
from fecam_cli.report.theme import themed

# Without a date, the same figure gives the same file.
_METADATA: dict[str, dict[str, None]] = {
    "pdf": {"CreationDate": None},
    "png": {},
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
}


def draw(results: Sequence[Result], analyses: Analyses | None = None) -> dict[str, Figure]:
    """Draw each figure that there is data for, and return them by the stems of their files."""
    results = [result for result in results if result.steps]
    if not results:
        raise UsageError("published figures have no curves to draw", "leave out --figures")
    with themed():
        figures = {"accuracy": accuracy_curves(results)}
        first = results[0]
        has_task_scores = any(score is not None for score in first.steps[-1].per_task)
        if len(results) == 1 and has_task_scores and not first.last_only:
            figures["task-matrix"] = task_matrix(first)
        if analyses and (analyses.base_spectrum.size or analyses.new_spectrum.size):
            figures["singular-values"] = singular_values(analyses)
        if analyses and analyses.raw_map is not None:
            figures["tsne"] = tsne_maps(analyses)
    return figures


def encode(figure: Figure, kind: str) -> bytes:
    """Return the figure as the bytes of a "pdf", "png" or "svg" file."""
    if kind not in _METADATA:
        raise UsageError(f"there is no figure format '{kind}'", f"choose from {some(_METADATA)}")
    file = io.BytesIO()
    with themed():
        figure.savefig(file, format=kind, dpi=300, metadata=_METADATA[kind])
    return file.getvalue()
