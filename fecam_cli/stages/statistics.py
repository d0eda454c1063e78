"""Writing `stats.h5` from new moments and from what an older file holds.

`fit`, `add` and `forget` differ only in the header that they want and the moments they bring.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fecam_cli import progress
from fecam_cli.errors import some
from fecam_cli.methods.backend import Backend, choose_backend
from fecam_cli.methods.family import METHODS, derive
from fecam_cli.methods.formula import Formula, Space, resolve
from fecam_cli.methods.moments import Moments
from fecam_cli.settings import Settings
from fecam_cli.stages.request import Request, differences
from fecam_cli.store.stats import Fingerprints, StatsFile, StatsHeader, writing_stats

log = logging.getLogger(__name__)

UNEQUAL = 5  # the ratio of class sizes from which small classes start to lose


@dataclass(frozen=True)
class Measured:
    task: int
    name: str
    moments: Moments
    fingerprints: Fingerprints | None = None


@dataclass(frozen=True)
class Chosen:
    given: Settings
    formula: Formula
    space: Space
    changes: list[str]  # from the old file's formula


def choose_formula(
    request: Request, old: StatsHeader | None, non_negative: bool, method: str = "fecam"
) -> Chosen:
    """The classifier's settings act together, so they are kept as a whole or taken as typed."""
    given = request.settings.only("classifier")
    if old:
        kept = Settings.recorded(old.given).only("classifier")
        same = resolve(given.over(kept), non_negative)[0] == old.formula
        if not given.given() or (same and not request.redo):
            given = kept
    given = given.over(Settings(method=method)) if method != "fecam" else given
    formula, space = resolve(given, non_negative)
    if not given.recipe and not (old and old.formula.recipe == formula.recipe):
        signs = "are never negative" if non_negative else "have negative values"
        log.info("Using recipe %s, since the features %s", formula.recipe, signs)
    changes = differences(old.formula.settings(), formula.settings()) if old else []
    return Chosen(
        given, formula, space, changes[:1] if changes and "--method" in changes[0] else changes
    )


def fitting_backend(settings: Settings, rows: int, classes: int, width: int) -> Backend:
    float64_flops = rows * width**2 + classes * width**3
    return choose_backend(settings.device, 2 * float64_flops)


def write_statistics(
    path: Path,
    header: StatsHeader,
    backend: Backend,
    fresh: Iterable[Measured] = (),
    old: StatsFile | None = None,
    old_tasks: Sequence[int] | None = None,
) -> None:
    """Moments that are not `fresh` come from `old`, where task t was `old_tasks[t]`, or t."""
    with writing_stats(path, header) as out:
        history, written = out.history(), set()
        for each in fresh:
            out.put_moments(each.task, each.name, each.moments, each.fingerprints)
            written.add((each.task, each.name))

        stale = history.names
        if old:
            for task, names in enumerate(history.tasks):
                source = task if old_tasks is None else old_tasks[task]
                for name in names:
                    if (task, name) not in written:
                        out.copy(old, old.moments_key(source, name), out.moments_key(task, name))
            if METHODS[header.formula.method].local and header.formula == old.about.formula:
                before, touched = old.history().appearances, {name for _, name in written}
                stale = []
                for name, tasks in history.appearances.items():
                    if name in touched or len(tasks) != len(before[name]):
                        stale.append(name)
                    else:
                        out.copy(old, old.model_key(name), out.model_key(name))

        classifier = derive(header.formula, history, backend, stale)
        out.put_shared(classifier.shared)
        with progress.track("Fitting", len(stale), "classes") as advance:
            for name, model in zip(stale, classifier.models, strict=True):
                out.put_model(name, model)
                advance(1)


def warn_of_small_classes(formula: Formula, counts: Mapping[str, int], width: int) -> None:
    if formula.method not in ("fecam", "fecam-diagonal") or not counts:
        return
    if lone := [name for name, count in counts.items() if count == 1]:
        log.warning(
            "%s: one sample gives no covariance, so the distance is Euclidean. "
            "--method fecam-pooled suits such classes better",
            some(lone),
        )
    largest = max(counts.values())
    starved = [
        name
        for name, count in counts.items()
        if UNEQUAL * count <= largest and 4 * count * formula.gamma1 < width
    ]
    if starved and formula.method == "fecam":
        log.warning(
            "class sizes run from %d to %d, and with --gamma1 %g the large classes will take the "
            "test samples of the small ones (%s). Use --method fecam-pooled, or --gamma1 100",
            *(min(counts.values()), largest, formula.gamma1, some(starved, 3)),
        )
