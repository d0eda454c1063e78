"""`table`: collecting the results of many runs, and of other tools' logs."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from fecam_cli.data.folders import subfolders
from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError
from fecam_cli.evaluation.collation import collate
from fecam_cli.evaluation.logs import read_log
from fecam_cli.report.results import Result
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.store.migrate import seed_of_result

log = logging.getLogger(__name__)

LOGS = ("*.log", "logs.pyd")
MAX_BYTES = 10**9


def collect(sources: Sequence[str]) -> list[Result]:
    """Return a row for each experiment in the `sources`, which may be written as LABEL=PATH."""
    results, given_labels = [], set()
    for source in dict.fromkeys(sources):
        label, _, path = source.partition("=")
        if Path(source).exists() or not (label and path):
            label, path = "", source
        found = _read(Path(path).expanduser())
        if label:
            is_one_row = len({result.label for result in found}) == 1
            found = [
                replace(r, label=label if is_one_row else f"{label}: {r.label}") for r in found
            ]
            given_labels |= {result.label for result in found}
        results += found
    return collate(results, given_labels)


def _is_run(path: Path) -> bool:
    directory = RunDirectory(path)
    signs = (directory.stats, directory.features, *directory.all_results)
    return any(sign.exists() for sign in signs)


def _read(path: Path) -> list[Result]:
    """Return the results in a run, in a file, or in all the runs and logs of a folder."""
    if not path.exists():
        raise FecamError(f"{path} does not exist", "name a run directory, a results file or a log")
    if _is_run(path):
        if results := _from_run(RunDirectory(path)):
            return results
        flag = f"--run-dir {shlex.quote(str(path))}"
        commands = (f"`fecam {name} {flag}`" for name in ("evaluate", "compare"))
        raise FecamError(f"{path} has no results", f"make some with {' or '.join(commands)}")
    runs = [RunDirectory(folder) for folder in subfolders(path) if _is_run(folder)]
    files = sorted(file for name in LOGS for file in path.rglob(name)) if path.is_dir() else [path]
    found = {file: _from_file(file) for file in files if not any(run.owns(file) for run in runs)}
    found |= {run.root: _from_run(run) for run in runs}
    if not any(found.values()):
        raise FecamError(
            f"found no results in {path}",
            "name a run directory, fecam's JSON, Mammoth's logs.pyd, or a PyCIL log with a line "
            "such as 'CNN top1 curve: [90.5]'",
        )
    for file, results in found.items():
        if not results:
            log.warning("%s has no results", file)
    return [result for results in found.values() for result in results]


def _from_file(path: Path) -> list[Result]:
    """Return each seed's result in one of fecam's JSON files, or in another tool's log."""
    if path.stat().st_size > MAX_BYTES:
        raise FecamError(
            f"{path} has more than {MAX_BYTES:,} bytes", "name a log or a results file"
        )
    text = read_text(path)
    try:
        found = msgspec.json.decode(text, type=Result | list[Result])
    except msgspec.DecodeError:
        found = read_log(text, path.stem)
    results = []
    for result in found if isinstance(found, list) else [found]:
        for each in result.runs:
            if each.steps:
                seed = seed_of_result(each.seed, each.settings) if each.identity else each.seed
                # A time belongs to one machine, and few rows would have one.
                each = replace(each, seed=seed, seconds=None, stored_bytes=None)
                results.append(replace(each, sources=[str(path)]))
    return results


def _from_run(directory: RunDirectory) -> list[Result]:
    """Return the results of a run's `evaluate` and `compare`. It warns of any that is outdated."""
    root, comparison_file = directory.root, directory.root / "compare.json"
    evaluated = _from_file(directory.results) if directory.results.is_file() else []
    compared = _from_file(comparison_file) if comparison_file.is_file() else []
    with closing(RunFiles(directory)) as files:
        stats, store = files.stats, files.store
    if stats and evaluated:
        if evaluated[0].identity.get("statistics") == stats.identity:
            evaluated = [replace(evaluated[0], pending_tasks=len(stats.pending))]
        else:
            log.warning("%s is not of the classifier that is now in %s", directory.results, root)
    if store and any(each.identity.get("features") != store.header.identity for each in compared):
        log.warning("%s is not of the features that are now in %s", comparison_file, root)
    return [replace(result, sources=[str(root)]) for result in evaluated + compared]
