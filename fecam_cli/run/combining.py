"""`combine`: taking in the classes of another run, as a step for `undo`."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fecam_cli.classifier.incremental import (
    CounterExamples,
)
from fecam_cli.errors import FecamError, some
from fecam_cli.features.loading import require_network
from fecam_cli.records import name_digest
from fecam_cli.run.changes import Change
from fecam_cli.run.context import Context
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.editing import save_edit, warn_if_inexact, with_former_names
from fecam_cli.run.files import RunFiles
from fecam_cli.run.indexing import all_fingerprints
from fecam_cli.run.joining import joinable_from_index, joined, overlapping
from fecam_cli.store.forgotten import Forgotten
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.store.stats import StatsFile, StatsHeader

log = logging.getLogger(__name__)


def combine(context: Context, other: Path) -> Change:
    """Take in the classes of another run on the same network. No image counts twice."""
    file = RunDirectory(other).stats
    if not file.is_file():
        raise FecamError(f"{other} has no {file.name}", "name the directory of a run with classes")
    ours = context.files.require_stats()
    header, old = ours.header, ours.classifier
    with StatsFile(file) as theirs:
        _refuse_other_features(header, theirs.header, other)
        foreign = theirs.classifier
        foreign = foreign.with_formula(replace(foreign.formula, rank=old.space.rank))
        foreign.verify()  # its records are copied unread
        forgotten = _forgotten_among(theirs.header, context.files.forgotten, old.names)
        if forgotten:
            log.warning(
                "leaving out %s, as this run has forgotten or changed a class that had such a "
                "name: only `fecam add` teaches it those photos",
                some(forgotten),
            )
        classes = {name: foreign.summary(name) for name in foreign.names if name not in forgotten}
        index = _index_of_run(other).joined(context.files.index)
        exact = joinable_from_index(old, index, classes)
        partly_shared = [name for name in overlapping(old, classes) if name not in exact]
        if partly_shared and not context.force:
            raise FecamError(
                f"the runs share some images of {some(partly_shared)}, and have others each, so "
                "the result cannot be exact",
                "take the shared ones out of one run with `fecam remove`, or add --force",
            )
        grown = joined(old, classes, index, exact)
        taught = all_fingerprints(replace(grown, counter_examples=CounterExamples()))
        new = grown.with_counter_examples(foreign.counter_examples).without_counter_examples(taught)
        if grown is old and len(new.counter_examples) == len(old.counter_examples):
            return Change(description=None, classes=old.names)

        changed = [name for name in classes if new.taught.get(name) is not old.taught.get(name)]
        merged = [name for name in changed if name in old.appearances and name not in exact]
        is_truncated = any(old.is_truncated(name) or foreign.is_truncated(name) for name in merged)
        warn_if_inexact(header, merged, is_truncated)
        approximate = {*partly_shared, *theirs.header.approximate}.intersection(changed)
        header = replace(header, approximate=[*header.approximate, *approximate])
        their_names = theirs.header.former_names
        header = with_former_names(header, {n: their_names[n] for n in changed if n in their_names})
        return save_edit(context, header, new, f"the combining with {other}", changed, exact, index)


def _index_of_run(run_dir: Path) -> PhotoIndex:
    """Return the index of another run's photos, which may be empty."""
    with closing(RunFiles(RunDirectory(run_dir))) as files:
        return files.index


def _refuse_other_features(ours: StatsHeader, theirs: StatsHeader, other: Path) -> None:
    """Refuse a classifier that was not learned from the same kind of features as ours."""
    own, foreign = require_network(ours.source.network), theirs.source.network
    instead = "give its photos to `fecam add` instead"
    if foreign is None or not own.is_same_as(foreign):
        name = foreign.describe() if foreign else "imported features"
        if name == own.describe():
            name = "other weights, or images that are prepared otherwise"
        raise FecamError(f"{other} is on another network ({name}) than {own.describe()}", instead)
    if replace(theirs.space, rank=None) != replace(ours.space, rank=None):
        raise FecamError(f"{other} has another --recipe or --tukey", instead)
    rank = theirs.space.rank
    if rank and (ours.space.rank is None or rank < ours.space.rank):
        raise FecamError(
            f"{other} has only --rank {rank}", f"lower this run's to that, or {instead}"
        )
    if own.preprocessing.draft != foreign.preprocessing.draft:
        log.warning(
            "only one of the runs has --draft, so a JPEG above 2 megapixels that came from %s is "
            "not known again as the same image",
            other,
        )
    if own.precision != foreign.precision:
        log.warning("%s ran its network in %s, so it differs a little", other, foreign.precision)


def _forgotten_among(theirs: StatsHeader, forgotten: Forgotten, present: list[str]) -> list[str]:
    """Return the classes of another run that this one has forgotten, under any name that they had.

    A class that this run has renamed or emptied stays out too.
    """
    erased, found = set(forgotten.erased), []
    for name in theirs.class_names:
        all_names = [name_digest(name), *theirs.former_names.get(name, ())]
        if not erased.isdisjoint(all_names) or (forgotten.excludes(name) and name not in present):
            found.append(name)
    return found
