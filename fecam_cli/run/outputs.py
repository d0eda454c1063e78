"""Writing results: JSON, distances, the HTML page, and figures for a paper."""

import hashlib
import logging
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.transforms import tukey
from fecam_cli.data.samples import Samples
from fecam_cli.errors import UsageError
from fecam_cli.evaluation.replay import Watcher
from fecam_cli.records import name_digest
from fecam_cli.report.results import Result
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.store.features import FeatureStore
from fecam_cli.store.files import replacing, write_file
from fecam_cli.store.stats import StatsHeader

if TYPE_CHECKING:
    from fecam_cli.report.analyses import Analyses

log = logging.getLogger(__name__)

ANALYSED_CLASSES = 10  # of the base task, and as many later ones
ANALYSED_ROWS = 100  # of each
FIGURE_FORMATS = ("pdf", "png")


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """What to draw besides the table."""

    report: bool = False
    analyses: bool = False
    figures: Path | None = None  # the folder to save them in
    figure_format: str | None = None

    def check(self, files: RunFiles) -> None:
        """Refuse a folder for the figures that belongs to the run, and a format that is idle."""
        if self.figure_format not in (None, *FIGURE_FORMATS):
            raise UsageError(f"--figure-format must be pdf or png, not {self.figure_format!r}")
        if self.figures:
            files.check_output(self.figures)
        elif self.figure_format:
            raise UsageError("--figure-format would have no effect", "add --figures DIR")

    def draw(
        self,
        title: str,
        results: Sequence[Result],
        store: FeatureStore | None,
        power: float | None = None,
        thumbnails: Iterable[tuple[str, str]] = (),
        run_dir: Path | None = None,
    ) -> bytes | None:
        """Save the figures if they are asked for, and return the page if that is.

        `thumbnails` are pairs of a photo's path and its picture. `run_dir` is the run that the
        page's commands need, where they do not make one.
        """
        wants_page = self.report or (self.analyses and not self.figures)
        if not (wants_page or self.figures):
            return None
        # matplotlib takes longer to load than `evaluate` takes to run.
        from fecam_cli.report import figures
        from fecam_cli.report.page import render_page

        analyses = None
        if self.analyses and store and results[0].tasks:
            analyses = _analyse(store, results[0].tasks, power)
        elif self.analyses:
            log.warning("--analyses needs a feature store and one class order: leaving them out")
        drawn, suffix = figures.draw(results, analyses), self.figure_format or "pdf"
        if self.figures:
            for name, figure in drawn.items():
                path = self.figures / f"{name}.{suffix}"
                write_file(path, figures.encode(figure, suffix))
                log.info("Wrote %s", path)
        if not wants_page:
            return None
        flags = ["--report"]
        if analyses:
            flags.append("--analyses")
        if run_dir:
            flags.append(f"--run-dir {shlex.quote(str(run_dir))}")
        return render_page(results, title, drawn, dict(thumbnails), flags).encode()


def _analyse(store: FeatureStore, tasks: Sequence[list[str]], power: float | None) -> "Analyses":
    """Return singular values and t-SNE of some rows of the first base and later classes."""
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


def forgotten_in(files: RunFiles) -> Callable[[str], bool]:
    """Return a test of whether a name is that of a forgotten class, which no result may hold."""
    erased = set(files.forgotten.erased)
    taught_again = set(files.stats.planned_names if erased and files.stats else ())
    return lambda name: name_digest(name) in erased and name not in taught_again


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def read_saved_result(directory: RunDirectory) -> Result | None:
    """Return the result in `results.json`, unless that is missing or unreadable."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(directory.results.read_bytes(), type=Result)
    return None


def is_page_outdated(directory: RunDirectory, header: StatsHeader) -> bool:
    """Return whether there is a `report.html`, and it is of another classifier than this one."""
    page = directory.report
    return page.exists() and header.identity.encode() not in page.read_bytes()


def publish(context: Context, contents: Mapping[Path, bytes | None]) -> None:
    """Write files of results together. Those that they replace move to `earlier-results/`."""
    new, kept_as = {}, {}
    for path, content in contents.items():
        old = path.read_bytes() if path.is_file() else None
        if content is None or content == old:
            continue
        new[path] = content
        if old is not None:
            name = f"{path.stem}-{hashlib.sha256(old).hexdigest()[:8]}{path.suffix}"
            kept_as[path] = context.directory.earlier_results / name
    if not new:
        log.info("%s is current", next(iter(contents)))
        return
    with context.writer.changing(context.files) as change:
        for path, content in new.items():
            if path in kept_as:
                change.link(path, kept_as[path])
            change.stage(path).write_bytes(content)
    for path in new:
        note = f"; the earlier one is now {kept_as[path]}" if path in kept_as else ""
        log.info("Wrote %s%s", path, note)


def publish_evaluation(
    context: Context,
    result: Result,
    drawing: Drawing,
    is_new: bool = True,
    thumbnails: Iterable[tuple[str, str]] = (),
) -> None:
    """Write `results.json` if the result `is_new`, and `report.html` if it is asked for or there.

    A page that is there always shows the result in `results.json`.
    """
    directory, files = context.directory, context.files
    content = to_json(result) if is_new else None
    if directory.report.exists():
        is_replaced = is_new and result != read_saved_result(directory)
        is_outdated = result.identity["statistics"].encode() not in directory.report.read_bytes()
        drawing = replace(drawing, report=drawing.report or is_replaced or is_outdated)
    store = None if result.is_of_folder else files.store
    power = files.require_stats().header.formula.power
    subject = "Your classifier" if result.is_of_folder else result.method
    title = f"{subject} on {result.dataset}"
    run_dir = directory.root.resolve() if result.is_of_folder else None
    page = drawing.draw(title, [result], store, power, thumbnails, run_dir)
    publish(context, {directory.results: content, directory.report: page})


def check_distances_file(files: RunFiles, path: Path, force: bool) -> None:
    """Refuse to save distances over a file of the run, or unforced over any other kind of file."""
    files.check_output(path)
    if path.is_file() and not force:
        with path.open("rb") as file:
            start = file.read(len(np.lib.format.MAGIC_PREFIX))
        if start not in (b"", np.lib.format.MAGIC_PREFIX):
            raise UsageError(
                f"{path} exists already, and is not a .npy file",
                "choose another name, or add --force to replace it",
            )


@contextmanager
def saving_distances(path: Path | None, names: list[str], test: Samples) -> Iterator[list[Watcher]]:
    """Yield the watchers that write distances to `path` as they come; none if there is no path.

    The columns are in the order of the original labels, and added classes follow.
    """
    if path is None:
        yield []
        return
    label_of = {name: label for label, name in enumerate(test.class_names)}
    order = np.argsort([label_of.get(name, len(label_of)) for name in names], kind="stable")
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(test), len(names))}
    with replacing(path) as temporary, temporary.open("wb") as file:

        def write_rows(distances: Floats) -> None:
            file.write(distances[:, order].astype("<f4").tobytes())

        np.lib.format.write_array_header_1_0(file, header)
        yield [write_rows]
    log.info("Wrote %s", path)
