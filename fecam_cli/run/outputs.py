"""Writing results: JSON, the HTML page and figures for a paper."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from fecam_cli.classifier.transforms import tukey
from fecam_cli.errors import UsageError
from fecam_cli.report.results import Result
from fecam_cli.run.contents import Contents
from fecam_cli.run.directory import Run
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import write_file
from fecam_cli.store.transaction import transaction

if TYPE_CHECKING:
    from fecam_cli.report.analyses import Analyses

log = logging.getLogger(__name__)

ANALYSED_CLASSES = 10  # of the base task, and as many later ones
ANALYSED_ROWS = 100


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def publish(run: Run, files: Mapping[Path, bytes | None]) -> None:
    """Write files of results together. Those that they replace move to `earlier-results/`."""
    new = {path: data for path, data in files.items() if data and not _holds(path, data)}
    if not new:
        log.info("%s is current", next(iter(files)))
        return
    kept = {
        path: run.earlier_results
        / f"{path.stem}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}{path.suffix}"
        for path in new
        if path.is_file()
    }
    with transaction(run.root) as change:
        for path, data in new.items():
            if path in kept:
                change.link(path, kept[path])
            change.stage(path).write_bytes(data)
    for path in new:
        log.info(
            "Wrote %s%s", path, f"; the earlier one is now {kept[path]}" if path in kept else ""
        )


def _analyse(store: FeatureStore, tasks: Sequence[list[str]], power: float | None) -> "Analyses":
    from fecam_cli.report.analyses import analyse

    by_class, rng = store.train.samples.by_class, np.random.default_rng(0)
    base = [name for name in tasks[0] if name in by_class]
    later = [name for task in tasks[1:] for name in task if name in by_class and name not in base]
    base, later = base[:ANALYSED_CLASSES], list(dict.fromkeys(later))[:ANALYSED_CLASSES]
    rows = [np.sort(rng.permutation(by_class[name])[:ANALYSED_ROWS]) for name in base + later]
    raw = np.concatenate([store.train.features(each) for each in rows])
    labels = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
    transformed = tukey(raw, power or 0.5) if store.header.source.non_negative else None
    log.info("Analysing the features of %d classes", len(rows))
    return analyse(raw, transformed, labels, labels < len(base), base + later)


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """What to draw besides the table."""

    report: bool = False
    analyses: bool = False
    figures: Path | None = None
    figure_format: str | None = None

    def check(self, held: Contents) -> None:
        if self.figures:
            held.check_output(self.figures)
        elif self.figure_format:
            raise UsageError("--figure-format would have no effect: add --figures DIR")

    def draw(
        self,
        title: str,
        results: Sequence[Result],
        store: FeatureStore | None,
        power: float | None = None,
        thumbnails: Iterable[str] = (),
    ) -> bytes | None:
        """Save the figures that are asked for, and return the page if it is."""
        report = self.report or (self.analyses and not self.figures)
        if not (report or self.figures):
            return None
        # matplotlib takes longer to load than `evaluate` takes to run.
        from fecam_cli.report import figures
        from fecam_cli.report.page import render_page

        analyses = None
        if self.analyses and store and results[0].tasks:
            analyses = _analyse(store, results[0].tasks, power)
        elif self.analyses:
            log.warning("--analyses needs a feature store and one class order: leaving them out")
        drawn, kind = figures.draw(results, analyses), self.figure_format or "pdf"
        for name, figure in drawn.items() if self.figures else ():
            write_file(
                path := Path(self.figures or "", f"{name}.{kind}"), figures.encode(figure, kind)
            )
            log.info("Wrote %s", path)
        return render_page(results, title, drawn, list(thumbnails)).encode() if report else None
