"""Naming the protocol of each result: its data set, the sizes of its tasks and its shots."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from fecam_cli.errors import FecamError, counted, some
from fecam_cli.report.results import Result

log = logging.getLogger(__name__)


def _class_counts(result: Result) -> list[int]:
    return [step.classes for step in result.steps]


def _task_count(result: Result) -> int:
    return len(result.steps) + (result.pending_tasks or 0)


def _is_known(result: Result) -> bool:
    """Return whether a result says how many classes each task of its protocol has."""
    return all(_class_counts(result)) and not result.pending_tasks


def _task_sizes(result: Result) -> str:
    """Return the tasks in a few signs, such as "50 + 5 × 10"."""
    tasks = counted(_task_count(result), "task")
    if not _is_known(result):
        return tasks
    first, *later = (b - a for a, b in pairwise([0, *_class_counts(result)]))
    if not later or first - min(later) == 1 < len(set(later)):
        return tasks
    if not any(later):
        return counted(1 + len(later), "domain")
    if len(set(later)) > 1:
        return f"{first} + {counted(len(later), 'task')}"
    return (
        f"{1 + len(later)} × {first}"
        if first == later[0]
        else f"{first} + {len(later)} × {later[0]}"
    )


def _could_be_of(result: Result, whole: Result) -> bool:
    """Return whether a run that stopped early, or a log without counts, fits another's tasks."""
    pairs = zip(_class_counts(result), _class_counts(whole), strict=False)
    return (
        (result.dataset, _task_count(result)) == (whole.dataset, _task_count(whole))
        and result.settings.get("shots") == whole.settings.get("shots")
        and all(own in (0, theirs) for own, theirs in pairs)
    )


def with_protocols(results: Sequence[Result]) -> list[Result]:
    """Return the measured results, each with the name of its protocol."""
    wholes = list(filter(_is_known, results))
    has_several_datasets = len({result.dataset for result in results}) > 1
    named = []
    for result in results:
        fitting = {_task_sizes(whole) for whole in wholes if _could_be_of(result, whole)}
        parts = [fitting.pop() if len(fitting) == 1 else _task_sizes(result)]
        if has_several_datasets:
            parts.insert(0, result.dataset)
        if result.settings.get("shots"):
            parts.append(counted(int(result.settings["shots"]), "shot"))
        named.append(replace(result, protocol=", ".join(filter(None, parts))))
    return named


def _spelling(name: str) -> str:
    """Return what the ways to type one name have in common."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("×", "x").replace("*", "x")
    return re.sub(r"[\s,]", "", plain).rstrip(".")


def spelt_alike(quoted: Sequence[Result]) -> list[Result]:
    """Return published results, with each protocol as its first line spells it."""
    first = {_spelling(result.protocol): result.protocol for result in reversed(quoted)}
    return [replace(result, protocol=first[_spelling(result.protocol)]) for result in quoted]


def among_protocols(quoted: Result, measured: Sequence[Result]) -> Result:
    """Return a published result under the name that the measured ones have for its protocol.

    It may name that by its tasks, by its data set and its tasks, or by a run's folder.
    """
    names = list(dict.fromkeys(result.protocol for result in measured))
    wanted, matches = _spelling(quoted.protocol), {}
    for result in measured:
        sizes = _task_sizes(result)
        others = (sizes, f"{result.dataset} {sizes}", *(Path(s).name for s in result.sources))
        if wanted == _spelling(result.protocol):
            return replace(quoted, protocol=result.protocol, dataset=result.dataset)
        if not wanted or wanted in map(_spelling, others):
            matches[result.protocol] = result.dataset
    if len(matches) > 1:
        raise FecamError(
            f"{quoted.sources[0]} does not say which protocol '{quoted.label}' was run on",
            f"give it a column 'protocol' with one of {some(matches, len(matches))}",
        )
    if matches:
        ((protocol, dataset),) = matches.items()
        return replace(quoted, protocol=protocol, dataset=dataset)
    if names:
        log.warning(
            "the published '%s' has columns of its own, as its protocol '%s' is none of %s",
            *(quoted.label, quoted.protocol, some(names, len(names))),
        )
    return quoted
