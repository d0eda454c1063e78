"""Writing `stats.h5` from new moments and from what an older file holds.

`fit`, `add` and `forget` differ only in the header that they want and the moments they bring.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fecam_cli import progress
from fecam_cli.methods.backend import Backend, choose_backend
from fecam_cli.methods.family import METHODS, derive
from fecam_cli.settings import Settings
from fecam_cli.stages.measuring import Measured
from fecam_cli.store.stats import (
    NO_IMAGES,
    Fingerprints,
    Key,
    StatsFile,
    StatsHeader,
    StatsWriter,
    writing_stats,
)


def fitting_backend(settings: Settings, rows: int, classes: int, width: int) -> Backend:
    float64_flops = rows * width**2 + classes * width**3
    return choose_backend(settings.device, 2 * float64_flops)


def _carry_moments(
    out: StatsWriter, old: StatsFile, old_tasks: Sequence[int], fresh: Collection[Key]
) -> dict[Key, Fingerprints]:
    """Copy all moments but the `fresh` ones. Returns the fingerprints that go with them."""
    fingerprints = {}
    for task, (each, source) in enumerate(zip(out.about.tasks, old_tasks, strict=True)):
        for name in each.classes:
            if (task, name) not in fresh:
                out.copy(old, old.moments_key(source, name), out.moments_key(task, name))
                fingerprints[task, name] = old.fingerprints.get((source, name), NO_IMAGES)
    return fingerprints


def _carry_models(out: StatsWriter, old: StatsFile, fresh: Collection[Key]) -> set[str]:
    """Copy the models of the classes that nothing has changed, and return their names."""
    formula = out.about.formula
    if not (METHODS[formula.method].local and formula == old.about.formula):
        return set()
    before, now = old.history().appearances, out.history().appearances
    touched = {name for _, name in fresh}
    same = [name for name in now if name not in touched and len(now[name]) == len(before[name])]
    for name in same:
        out.copy(old, old.model_key(name), out.model_key(name))
    return set(same)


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
        written: dict[Key, Fingerprints] = {}
        for each in fresh:
            out.put_moments(each.task, each.name, each.moments)
            written[each.task, each.name] = each.fingerprints
        places = old_tasks or range(len(header.tasks))
        out.put_fingerprints(written | (_carry_moments(out, old, places, written) if old else {}))

        kept = _carry_models(out, old, written) if old else set()
        stale = [name for name in header.class_names if name not in kept]
        classifier = derive(header.formula, out.history(), backend, stale)
        out.put_shared(classifier.shared)
        with progress.track("Fitting", len(stale), "classes") as advance:
            for name, model in zip(stale, classifier.models, strict=True):
                out.put_model(name, model)
                advance(1)
