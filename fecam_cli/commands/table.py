"""`table`: one table and one figure from many runs, and from other tools' logs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from fecam_cli.data.folders import subfolders
from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError
from fecam_cli.evaluation.collation import collate
from fecam_cli.evaluation.logs import read_log
from fecam_cli.report.results import Result
from fecam_cli.run.contents import Contents
from fecam_cli.run.directory import Run
from fecam_cli.run.outputs import Drawing
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)

LOGS = ("*.log", "logs.pyd")
MAX_BYTES = 10**9


def _from_file(path: Path) -> list[Result]:
    if path.stat().st_size > MAX_BYTES:
        raise FecamError(f"{path} has more than {MAX_BYTES:,} bytes: name a log or a results file")
    text = read_text(path)
    try:
        found = msgspec.json.decode(text, type=Result | list[Result])
    except msgspec.DecodeError:
        found = read_log(text, path.stem)
    results = found if isinstance(found, list) else [found]
    runs = (run for result in results for run in result.runs if run.steps)
    # A time belongs to one machine, and few rows would have one.
    runs = (replace(run, seconds=None, stored_bytes=None, sources=[str(path)]) for run in runs)
    # Version 0.1 has the seed only among the settings.
    return [
        replace(r, seed=r.settings.get("seed")) if r.seed is None and r.identity else r
        for r in runs
    ]


def _from_run(run: Run) -> list[Result]:
    """The results of `evaluate` and `compare`, unless the run has since moved on."""
    files = [run.results, run.root / "compare.json"]
    evaluated, compared = (_from_file(file) if file.is_file() else [] for file in files)
    with Contents(Request(run)) as held:
        if (stats := held.stats) and evaluated:
            if evaluated[0].identity.get("statistics") == stats.identity:
                evaluated = [replace(evaluated[0], pending_tasks=len(stats.pending))]
            else:
                log.warning("%s is not of the classifier that is now in %s", run.results, run.root)
        if held.store and any(
            r.identity.get("features") != held.store.header.identity for r in compared
        ):
            log.warning("%s is not of the features that are now in %s", files[1], run.root)
    return [replace(result, sources=[str(run.root)]) for result in evaluated + compared]


def _is_run(path: Path) -> bool:
    run = Run(path)
    return any(each.exists() for each in (run.stats, run.features, *run.all_results))


def _read(path: Path) -> list[Result]:
    if not path.exists():
        raise FecamError(f"{path} does not exist: name a run directory, a results file or a log")
    if _is_run(path):
        if results := _from_run(run := Run(path)):
            return results
        advice = run.addressed("make some with `fecam evaluate` or `fecam compare`")
        raise FecamError(f"{path} has no results: {advice}")
    runs = [Run(folder) for folder in subfolders(path) if _is_run(folder)]
    files = sorted(file for name in LOGS for file in path.rglob(name)) if path.is_dir() else [path]
    found = {file: _from_file(file) for file in files if not any(run.owns(file) for run in runs)}
    found |= {run.root: _from_run(run) for run in runs}
    if not any(found.values()):
        raise FecamError(
            f"found no results in {path}: name a run directory, fecam's JSON, Mammoth's logs.pyd, "
            "or a PyCIL log with a line such as 'CNN top1 curve: [90.5]'"
        )
    for file in (file for file, results in found.items() if not results):
        log.warning("%s has no results", file)
    return [result for results in found.values() for result in results]


def table(request: Request, sources: Sequence[str], drawing: Drawing) -> list[Result]:
    """A row for each experiment in the `sources`, which may be written as LABEL=PATH."""
    results, named = [], set()
    for source in dict.fromkeys(sources or [str(request.run.root)]):
        name, _, path = source.partition("=")
        if Path(source).exists() or not (name and path):
            name, path = "", source
        own = _read(Path(path).expanduser())
        if name:
            alone = len({result.label for result in own}) == 1
            own = [replace(r, label=name if alone else f"{name}: {r.label}") for r in own]
            named |= {result.label for result in own}
        results += own
    with Contents(request) as held:
        drawing.check(held)
    rows = collate(results, named)
    drawing.draw("", rows, None)
    return rows
