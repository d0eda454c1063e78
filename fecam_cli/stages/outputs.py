"""Writing results: JSON, the HTML page and figures for a paper."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from fecam_cli.methods.transforms import tukey
from fecam_cli.records import Task
from fecam_cli.report.results import Result
from fecam_cli.stages.inputs import stored_listing
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import write_file

if TYPE_CHECKING:
    from fecam_cli.report.analyses import Analyses

log = logging.getLogger(__name__)

ANALYSED_CLASSES = 10  # of the base task, and as many later ones
ANALYSED_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """What to draw besides the table."""

    report: bool = False
    analyses: bool = False
    figures: Path | None = None
    figure_format: str = "pdf"


def to_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"


def publish(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    if path.is_file() and path.read_bytes() == data:
        log.info("%s is current", path)
    else:
        write_file(path, data)
        log.info("Wrote %s", path)


def _analyse(store: FeatureStore, tasks: Sequence[Task], power: float | None) -> "Analyses":
    from fecam_cli.report.analyses import analyse

    train, rng = stored_listing(store.train), np.random.default_rng(0)
    base = [name for name in tasks[0].classes if name in train.by_class]
    later = [n for task in tasks[1:] for n in task.classes if n in train.by_class and n not in base]
    base, later = base[:ANALYSED_CLASSES], list(dict.fromkeys(later))[:ANALYSED_CLASSES]
    rows = [np.sort(rng.permutation(train.by_class[n])[:ANALYSED_ROWS]) for n in base + later]
    raw = np.concatenate([store.train.features(each) for each in rows])
    labels = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
    transformed = tukey(raw, power or 0.5) if store.header.source.non_negative else None
    log.info("Analysing the features of %d classes", len(rows))
    return analyse(raw, transformed, labels, labels < len(base), base + later)


def draw(
    drawing: Drawing,
    page: Path,
    title: str,
    results: Sequence[Result],
    store: FeatureStore | None,
    power: float | None = None,
) -> None:
    report = drawing.report or (drawing.analyses and not drawing.figures)
    if not (report or drawing.figures):
        return
    from fecam_cli.report import figures  # matplotlib takes longer to load than `evaluate` to run
    from fecam_cli.report.page import render_page

    analyses = None
    if drawing.analyses and store and results[0].tasks:
        analyses = _analyse(store, [Task(classes=names) for names in results[0].tasks], power)
    elif drawing.analyses:
        log.warning("--analyses needs a feature store and one class order: leaving them out")
    drawn = figures.draw(results, analyses)
    if report:
        publish(page, render_page(results, title, drawn))
    for name, figure in drawn.items() if drawing.figures else ():
        style: Any = drawing.figure_format
        publish(Path(drawing.figures or "", f"{name}.{style}"), figures.encode(figure, style))
