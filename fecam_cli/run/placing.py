"""From proposals to folders: where each photo of a heap goes, and under which name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.backend import Floats
from fecam_cli.classifier.confidence import Judge
from fecam_cli.classifier.heap_map import HeapMap, Indices
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.proposals import NO_CLASS, NO_GROUP, UNLABELLED, group_only, propose
from fecam_cli.data.folders import class_name
from fecam_cli.data.sorted_folders import LONGEST_NAME, UNSURE, folders_of_classes, new_group_folder
from fecam_cli.report.formats import Table, to_csv
from fecam_cli.run.moving import Outside, Target
from fecam_cli.store.photo_index import PhotoIndex


class Reason(StrEnum):
    """Why a photo goes where it does."""

    TAUGHT = "taught"
    SURE = "sure"
    NEW = "new group"
    UNSURE = "unsure"
    NO_CLASS = "like a counter-example"
    COUNTER_EXAMPLE = "counter-example"


class Verdict(NamedTuple):
    reason: Reason
    label: str | None = None  # the class that the photo has, or else the nearest one
    confidence: float | None = None  # in that nearest one
    group: int | None = None  # from 1 up
    rank: float = 0.0  # the higher, the better it fits where it goes


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one photo goes. These fields are the columns of the list."""

    path: str
    sorted_as: str  # from the sorted folder, with "/"
    folder: str
    reason: Reason
    label: str | None
    confidence: float | None


def verdicts_on(
    photos: PhotoIndex,
    heap: HeapMap,
    owners: Mapping[int, Target],
    classifier: IncrementalClassifier | None,
    judge: Judge | None,
    distances: Floats | None = None,
) -> dict[int, Verdict]:
    """Return the verdict on each photo of a heap by its fingerprint, the best fitting first.

    `owners` says what those that are taught are of. The classifier's `distances` to the photos are
    measured here, in blocks, unless they are given.
    """
    names = classifier.names if classifier else []
    column_of: dict[Target, int] = {name: column for column, name in enumerate(names)}
    column_of[Outside.UNTAUGHT] = UNLABELLED
    fingerprints = photos.fingerprints.tolist()
    targets = [owners.get(each, Outside.UNTAUGHT) for each in fingerprints]
    labels = np.array([column_of.get(target, NO_CLASS) for target in targets])
    if classifier and judge:

        def measured(rows: Indices) -> Floats:
            return classifier.distances(photos.features[rows])

        distances_of = measured if distances is None else distances.__getitem__
        found = propose(heap, distances_of, labels, classifier, judge)
    else:
        found = group_only(heap, labels)

    def verdict(row: int) -> Verdict:
        target = targets[row]
        if isinstance(target, str):
            return Verdict(Reason.TAUGHT, target, rank=2.0)
        if target is Outside.NO_CLASS:
            return Verdict(Reason.COUNTER_EXAMPLE, rank=-1.0)
        label = names[found.columns[row]] if names else None
        confidence = float(found.confidence[row]) if names else None
        if found.groups[row] != NO_GROUP:
            group, typicality = int(found.groups[row]) + 1, float(found.typicality[row])
            return Verdict(Reason.NEW, label, confidence, group, typicality)
        reason = Reason.SURE if found.is_filed[row] else Reason.UNSURE
        reason = Reason.NO_CLASS if found.is_of_no_class[row] else reason
        return Verdict(reason, label, confidence, rank=confidence or 0.0)

    pairs = zip(fingerprints, map(verdict, range(len(photos))), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1].rank))


def _free_name(path: Path, folder: str, numbers: dict[str, Iterator[int]], taken: set[str]) -> str:
    """Return the place of a file in a folder, with a number if its name is taken in any case."""
    stem = class_name(path.stem).replace("\\", "_")  # which Windows would take for a folder
    stem = stem.encode()[: LONGEST_NAME - len(" (1234567).jpeg")].decode(errors="ignore")
    plain = f"{folder}/{stem}{path.suffix}"
    name, unused = plain, numbers.setdefault(plain.casefold(), count(2))
    while name.casefold() in taken:
        name = f"{folder}/{stem} ({next(unused)}){path.suffix}"
    taken.add(name.casefold())
    return name


def place(photos: Sequence[tuple[Path, Verdict]]) -> list[Placement]:
    """Return a place for each photo, in the same order."""
    filed = (Reason.TAUGHT, Reason.SURE)
    folders = folders_of_classes(sorted({str(v.label) for _, v in photos if v.reason in filed}))
    placements, numbers, taken = [], dict[str, Iterator[int]](), set[str]()
    for path, verdict in photos:
        folder = new_group_folder(verdict.group) if verdict.group else UNSURE
        if verdict.reason in filed:
            folder = folders[str(verdict.label)]
        placement = Placement(
            path=class_name(str(path)),
            sorted_as=_free_name(path, folder, numbers, taken),
            folder=folder,
            reason=verdict.reason,
            label=verdict.label,
            confidence=verdict.confidence,
        )
        placements.append(placement)
    return placements


def as_csv(placements: Iterable[Placement]) -> str:
    """Return the list of where each photo went."""
    records = [vars(each) for each in placements]
    return to_csv([Table(title="", header=[], rows=[], numeric=[], records=records)])
