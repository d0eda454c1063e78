"""`table`: collecting the results of many runs, and of other tools' logs."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from fecam_cli.data.folders import subfolders
from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.evaluation.collation import collate, with_usual_names
from fecam_cli.evaluation.logs import read_log
from fecam_cli.evaluation.protocols import among_protocols, spelt_alike, with_protocols
from fecam_cli.evaluation.published_figures import read_published
from fecam_cli.report.measures import name_of
from fecam_cli.report.results import Result
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.files import RunFiles
from fecam_cli.run.studies.kept_rows import KeptRows
from fecam_cli.store.migrate import seed_of_result

log = logging.getLogger(__name__)

LOGS = ("*.log", "logs.pyd")
MAX_BYTES = 10**9


def _splits(text: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a text as LABEL=NAME, starting with no label. Both may hold "="."""
    yield "", text
    for place, sign in enumerate(text):
        if sign == "=" and 0 < place < len(text) - 1:
            yield text[:place].strip(), text[place + 1 :].strip()


def _label_and_path(source: str) -> tuple[str, Path]:
    readings = [(label, Path(path).expanduser()) for label, path in _splits(source)]
    return next((each for each in readings if each[1].exists()), readings[-1])


def collect(sources: Sequence[str]) -> list[Result]:
    """Return a row for each experiment in the `sources`, which may be written as LABEL=PATH."""
    measured, quoted, owners = [], [], []
    for label, path in map(_label_and_path, dict.fromkeys(sources)):
        if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
            quoted += [replace(r, protocol=r.protocol or label) for r in read_published(path)]
            continue
        found = _read(path)
        is_one_row = len({result.label for result in found}) == 1
        measured += [replace(r, label=label) if label and is_one_row else r for r in found]
        owners += [_Source(label, is_one_row)] * len(found)
    rows = collate(*_labelled(with_protocols(with_usual_names(measured)), owners))
    if not any(row.trains_network for row in rows):
        rows = [replace(row, stored_bytes=None) for row in rows]  # few of them would have it
    quoted = [among_protocols(result, rows) for result in spelt_alike(quoted)]
    if len({(result.label, result.protocol) for result in quoted}) < len(quoted):
        raise FecamError("a method has published figures twice for one protocol", "rename one line")
    return rows + quoted


class _Source(NamedTuple):
    label: str  # that the user gave it, if any
    is_one_row: bool


def _labelled(results: list[Result], sources: list[_Source]) -> tuple[list[Result], set[str]]:
    """Return the results under the labels of sources with several rows, and all users' labels.

    Such labels name protocols if each stands for one of several. Otherwise they lead the rows'.
    """
    pairs = {
        (s.label, r.protocol)
        for r, s in zip(results, sources, strict=True)
        if s.label and not s.is_one_row
    }
    names = {protocol: label for label, protocol in pairs}
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
    name_protocols = is_one_to_one and len({result.protocol for result in results}) > 1
    labelled, users_labels = [], set()
    for result, source in zip(results, sources, strict=True):
        if name_protocols:
            result = replace(result, protocol=names.get(result.protocol, result.protocol))
        elif source.label and not source.is_one_row:
            result = replace(result, label=f"{source.label}: {result.label}")
        if source.label and (source.is_one_row or not name_protocols):
            users_labels.add(result.label)
        labelled.append(result)
    return labelled, users_labels


def choose(rows: Sequence[Result], wanted: Sequence[str]) -> list[Result]:
    """Return the rows with the `wanted` labels, in that order. NEW=LABEL renames one."""
    if not wanted:
        return list(rows)
    labels, chosen, start = dict.fromkeys(row.label for row in rows), [], 0
    picked: dict[str, str] = {}
    while start < len(wanted):
        # A label may hold a comma, at which the command line has cut it.
        readings = (
            (end, new, label)
            for end in range(start + 1, len(wanted) + 1)
            for new, label in _splits(", ".join(wanted[start:end]))
            if label in labels and len(new) < len(wanted[start])
        )
        found = max(readings, key=lambda reading: reading[0], default=None)
        if found is None:
            raise UsageError(
                f"there is no row '{wanted[start]}'", f"choose from {some(labels, 30)}"
            )
        start, new, label = found
        picked[label] = new or label
        chosen += [replace(row, label=new or label) for row in rows if row.label == label]
    if len({(name_of(row), row.protocol) for row in chosen}) < len(chosen):
        raise UsageError("two of the --rows have one name", "give each its own")
    _check_no_protocol_is_lost(rows, chosen, picked)
    return chosen


def _check_no_protocol_is_lost(
    rows: Sequence[Result], chosen: Sequence[Result], picked: dict[str, str]
) -> None:
    """Refuse a label that another protocol has only with marks, as in "lwf, epochs 3".

    `picked` has the new name of each label that was asked for.
    """
    filled = {(row.label, row.protocol) for row in chosen}
    for label, name in picked.items():
        marked = [row for row in rows if row.label.startswith(f"{label}, ")]
        left_out = [row for row in marked if (name, row.protocol) not in filled]
        if left_out and not any(row.label in picked for row in left_out):
            raise UsageError(
                f"'{label}' was run in several ways on {left_out[0].protocol}: "
                f"{some(row.label for row in left_out)}",
                f"add the one that you mean to --rows, as in '{name}={left_out[0].label}'",
            )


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
        found = read_log(text, path)
    return _each_seed(found if isinstance(found, list) else [found], path)


def _each_seed(found: Sequence[Result], source: Path) -> list[Result]:
    results = []
    for each in (run for result in found for run in result.runs if run.steps):
        seed = seed_of_result(each.seed, each.settings) if each.identity else each.seed
        # A time belongs to one machine, and few rows would have one.
        results.append(replace(each, seed=seed, seconds=None, sources=[str(source)]))
    return results


def _from_run(directory: RunDirectory) -> list[Result]:
    """Return the results of a run's `evaluate` and `compare`. It warns of any that is outdated."""
    root, kept = directory.root, KeptRows(directory, "compare")
    evaluated = _from_file(directory.results) if directory.results.is_file() else []
    compared = _each_seed(kept.results(), root)
    if not compared and kept.last_results.is_file():
        compared = _from_file(kept.last_results)
    with closing(RunFiles(directory)) as files:
        stats, store = files.stats, files.store
    if stats and evaluated:
        if evaluated[0].identity.get("statistics") == stats.identity:
            evaluated = [replace(evaluated[0], pending_tasks=len(stats.pending))]
        else:
            log.warning("%s is not of the classifier that is now in %s", directory.results, root)
    _warn_of_outdated_rows(compared, root, store.header.identity if store else None)
    return [replace(result, sources=[str(root)]) for result in evaluated + compared]


def _warn_of_outdated_rows(rows: Sequence[Result], root: Path, features: str | None) -> None:
    """Warn of a run's rows that were made from other features or images than its later ones."""

    def labels(results: Iterable[Result]) -> str:
        return some(dict.fromkeys(result.label for result in results))

    own = [row for row in rows if "features" in row.identity and "base" not in row.identity]
    outdated = [row for row in own if features not in (None, row.identity["features"])]
    if outdated:
        log.warning(
            "the rows %s are not of the features that are now in %s", labels(outdated), root
        )
        return
    versions = defaultdict[object, dict[str, list[Result]]](dict)
    for row in rows:
        if "images" in row.identity:
            data = tuple(map(row.settings.get, ("dataset", "split_seed", "test_fraction")))
            versions[data].setdefault(row.identity["images"], []).append(row)
    for same_data in versions.values():
        if len(same_data) > 1:
            sides = " against ".join(map(labels, same_data.values()))
            log.warning("the images changed between the rows of %s: %s", root, sides)
