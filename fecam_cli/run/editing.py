"""What the commands that mend a classifier share: naming its classes, and writing it for `undo`."""

import logging
from collections.abc import Collection
from dataclasses import replace

from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import some
from fecam_cli.records import digest, hidden_name
from fecam_cli.run.class_names import warn_of_lookalikes
from fecam_cli.run.contents import Contents
from fecam_cli.store.stats import StatsFile, write_stats

log = logging.getLogger(__name__)


def warn_if_inexact(stats: StatsFile, merged: Collection[str]) -> None:
    """Say why the outcome is not that of one clean `add`, if these classes' moments change."""
    formula, rank = stats.header.formula, stats.header.space.rank
    reasons = [f"--rank {rank} has cut their scatter"] * bool(rank)
    if not set(merged).isdisjoint(stats.header.approximate):
        reasons.append("an earlier merge had shared images: `forget` and `add` make it exact")
    reasons += ["--merge halves does not weigh their images equally"] * (formula.merge != "exact")
    if merged and reasons:
        log.warning("the result for %s is approximate, as %s", some(merged), " and ".join(reasons))
    if formula.method == "fecam-common":
        log.warning("fecam-common depends on the steps in which classes came, and keeps those")


def commit(
    held: Contents,
    new: IncrementalClassifier,
    step: str,
    changed: Collection[str],
    approximate: Collection[str] = (),
    former_names: dict[str, list[str]] | None = None,
) -> None:
    """Write the classifier in which these classes have `changed`, as a step for `undo`.

    A class that has lost or renamed samples of the run's data set leaves that data set, so that no
    later `fit` brings them back. All that is left of it then counts as added. The header
    remembers those that become `approximate`.
    """
    stats, run = held.require_stats(), held.run
    old, header = stats.classifier, stats.header
    leaving = frozenset(
        name
        for name in changed
        if header.features and name in old.appearances and not old.is_all_taught(name)
        if name not in new.appearances or new.is_all_taught(name)
    )
    marks = {
        name: digest(header.added.get(name), step, new.taught[name].fingerprints.tolist())
        for name in changed
        if name in new.taught
    }
    added = {name: mark for name, mark in header.added.items() if name in new.taught} | marks
    pending = [rest for task in header.pending if (rest := task.without(leaving)).classes]
    header = replace(header, added=added, pending=pending, edited=True, unrecorded=held.unrecorded)
    inexact = sorted({*header.approximate, *approximate}.intersection(new.names))
    header = replace(header, approximate=inexact, former_names=former_names or header.former_names)
    with held.changing(step, [run.forgotten] * bool(leaving), added.values()) as change:
        if leaving:
            change.stage(run.forgotten).write_bytes(
                held.forgotten.excluding(map(hidden_name, leaving)).encode()
            )
        header = write_stats(change.stage(run.stats), header, new)
    log.info("Wrote %s: %s", run.stats, header.describe())
    warn_of_lookalikes({n: new.summary(n).fingerprints.tolist() for n in new.names}, changed)
    if leaving:
        log.warning(
            "later stages will leave out the data set's images of %s, so that this change lasts",
            some(sorted(leaving)),
        )
