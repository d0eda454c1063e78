"""`combine`: take in the classes of another run on the same network."""

import logging
from dataclasses import replace
from pathlib import Path

from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.errors import FecamError, some
from fecam_cli.features.loading import require_network
from fecam_cli.records import hidden_name
from fecam_cli.run.directory import Run
from fecam_cli.run.editing import commit, warn_if_inexact
from fecam_cli.run.joining import joined, overlapping
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request
from fecam_cli.store.stats import StatsFile, StatsHeader

log = logging.getLogger(__name__)


def _check(ours: StatsHeader, theirs: StatsHeader, other: Path) -> None:
    """Refuse moments that are not of the same features as ours."""
    own, foreign = require_network(ours.source.network), theirs.source.network
    anew = "`add` its images to this run instead"
    if not (foreign and own.is_same_as(foreign)):
        name = foreign.describe() if foreign else "imported features"
        how = (
            "other weights, or images that are prepared otherwise"
            if name == own.describe()
            else name
        )
        raise FecamError(f"{other} is on another network ({how}) than {own.describe()}: {anew}")
    if replace(theirs.space, rank=None) != replace(ours.space, rank=None):
        raise FecamError(f"{other} has another --recipe or --tukey: {anew}")
    if (rank := theirs.space.rank) and rank < (ours.space.rank or rank + 1):
        raise FecamError(f"{other} has only --rank {rank}: lower this run's to that, or {anew}")
    if own.preprocessing.draft != foreign.preprocessing.draft:
        log.warning(
            "only one of the runs has --draft, so a JPEG above 2 megapixels that came from %s is "
            "not known again as the same image",
            other,
        )
    if own.precision != foreign.precision:
        log.warning(
            "the features of %s are in %s, so they differ a little", other, foreign.precision
        )


def _size(classifier: IncrementalClassifier, name: str) -> int:
    return len(classifier.summary(name).fingerprints) if name in classifier.appearances else 0


def combine(request: Request, other: Path) -> None:
    if not (file := Run(other).stats).is_file():
        raise FecamError(f"{other} has no {file.name}: name the directory of a run with classes")
    with (
        plan_to_write(request, lambda blank: blank.held.require_stats()) as plan,
        StatsFile(file) as theirs,
    ):
        held, ours = plan.held, plan.held.require_stats()
        _check(ours.header, theirs.header, other)
        old, foreign = ours.classifier, theirs.classifier
        foreign = foreign.with_formula(replace(foreign.formula, rank=old.space.rank))
        foreign.verify()  # its records are copied unread
        erased, their_former = set(held.forgotten.erased), theirs.header.former_names
        gone = [
            name
            for name in foreign.names
            if not erased.isdisjoint([hidden_name(name), *their_former.get(name, ())])
            or (held.forgotten.excludes(name) and name not in old.appearances)
        ]
        if gone:
            log.warning(
                "leaving out %s, which this run has forgotten: only `add` teaches that", some(gone)
            )
        classes = {name: foreign.summary(name) for name in foreign.names if name not in gone}
        if (both := overlapping(old, classes)) and not request.force:
            raise FecamError(
                f"the runs share some images of {some(both)}, and have others each, so the result "
                "cannot be exact: `remove` the shared ones from one run, or add --force"
            )
        if (new := joined(old, classes)) is old:
            log.info("%s is current: it has all the images of %s", held.run.stats, other)
            return
        changed = [name for name in classes if new.taught.get(name) is not old.taught.get(name)]
        warn_if_inexact(ours, [name for name in changed if name in old.appearances])
        inexact = {*both, *theirs.header.approximate}.intersection(changed)
        former = dict(ours.header.former_names)
        for name in their_former.keys() & changed:
            former[name] = sorted({*former.get(name, ()), *their_former[name]})
        commit(held, new, f"the combining with {other}", changed, inexact, former)
    gains = [f"'{name}' ({_size(new, name) - _size(old, name):,})" for name in changed]
    log.info("New images: %s%s", ", ".join(gains[:20]), ", …" * (len(gains) > 20))
