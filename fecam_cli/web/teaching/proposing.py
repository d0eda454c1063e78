"""Proposals that follow each correction at once, while the run is still being written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fecam_cli.classifier.following import FollowedDistances
from fecam_cli.classifier.heap_map import HeapMap
from fecam_cli.errors import FecamError
from fecam_cli.run.moving import Outside, Target, moved
from fecam_cli.run.placing import Verdict, verdicts_on
from fecam_cli.run.taught import Taught
from fecam_cli.store.photo_index import PhotoIndex
from fecam_cli.web.teaching.heap import Origin, Reading, Snapshot

# The map, and what the classes share, take far longer than the rest. So they are made again only
# once the number of taught photos or of classes has changed by this share.
GROWTH = 0.2


@dataclass(frozen=True, kw_only=True, eq=False)
class Proposed:
    """The run as it will be once all wishes are saved, and the verdicts that go with that."""

    state: Taught = field(default_factory=Taught)
    owners: dict[int, Target] = field(default_factory=dict)
    verdicts: dict[int, Verdict] = field(default_factory=dict)


def _as_index(readings: Mapping[int, Reading]) -> PhotoIndex:
    """Return photos in the order of their fingerprints, which no name of a file can change."""
    order = sorted(readings)
    features = np.stack([readings[each].features for each in order])
    return PhotoIndex.of(np.array(order, np.uint64), [None] * len(order), features)


def _once_saved(saved: Taught, wishes: Mapping[int, Target], read: Mapping[int, Reading]) -> Taught:
    if not (wishes and saved.classifier):
        return saved
    by_target: dict[Target, list[int]] = {}
    for fingerprint, target in wishes.items():
        by_target.setdefault(target, []).append(fingerprint)
    arrays = {target: np.array(each, np.uint64) for target, each in by_target.items()}
    try:
        return saved.after(moved(saved.classifier, saved.index, _as_index(read), arrays))
    except FecamError:  # the saving fails in the same way, and says so
        return saved


class _Question(NamedTuple):
    """All that decides the proposals. Two are equal only if they have the very same `photos`."""

    photos: PhotoIndex
    epoch: int
    has_classes: bool
    owners: dict[int, Target]


class _Basis(NamedTuple):
    """What takes long to make, and serves for many questions."""

    question: _Question  # that it was made for
    sizes: tuple[float, int]  # the numbers of taught photos and of classes at that time
    map: HeapMap
    distances: FollowedDistances | None

    def serves(self, question: _Question, sizes: tuple[float, int]) -> bool:
        is_same = question.photos is self.question.photos and question.epoch == self.question.epoch
        return is_same and np.allclose(sizes, self.sizes, rtol=GROWTH)


class Proposer:
    """Keeps the last proposals and their map, and renews only what a change has outdated."""

    def __init__(self) -> None:
        self._heap: Snapshot | None = None
        self._photos = PhotoIndex()  # those of that heap, each once
        self._basis: _Basis | None = None
        self._question: _Question | None = None
        self._answer = Proposed()

    def propose(
        self, heap: Snapshot, saved: Taught, epoch: int, wishes: Mapping[str, Target]
    ) -> Proposed:
        """Return the proposals for a heap, given where the photos with these ids are to go.

        They stay as they are when the wishes are saved, so that no photo moves a second time under
        the pointer. Any other change to the run comes with a new `epoch`.
        """
        read = {i: heap.readings[i] for i in wishes if i in heap.readings}
        moving = {reading.fingerprint: wishes[i] for i, reading in read.items()}
        moving = {k: v for k, v in moving.items() if v != saved.owners.get(k, Outside.UNTAUGHT)}
        owners: dict[int, Target] = saved.owners | moving
        owners = {k: v for k, v in owners.items() if v is not Outside.UNTAUGHT}
        self._take_in(heap)
        question = _Question(self._photos, epoch, saved.classifier is not None, owners)
        if question != self._question:
            photos = {r.fingerprint: r for r in read.values() if r.fingerprint in moving}
            state = _once_saved(saved, moving, photos)
            verdicts = self._verdicts(question, state) if len(self._photos) else {}
            self._answer = Proposed(state=state, owners=owners, verdicts=verdicts)
            self._question = question
        return self._answer

    def _take_in(self, heap: Snapshot) -> None:
        if heap is self._heap:
            return
        ids = (p.id for p in heap.photos.values() if p.origin is not Origin.INDEX)
        found = {r.fingerprint: r for r in map(heap.readings.get, ids) if r}
        is_same_network = self._heap is not None and heap.network is self._heap.network
        if not is_same_network or sorted(found) != self._photos.fingerprints.tolist():
            self._photos = _as_index(found) if found else PhotoIndex()
        self._heap = heap

    def _verdicts(self, question: _Question, state: Taught) -> dict[int, Verdict]:
        classifier, photos, basis = state.classifier, question.photos, self._basis
        sizes = (classifier.centres.counts.sum() if classifier else 0, len(state.names))
        if not (basis and basis.serves(question, sizes)):
            followed = FollowedDistances(photos.features, classifier) if classifier else None
            heap_map = HeapMap.of(photos.features, classifier)
            basis = self._basis = _Basis(question, sizes, heap_map, followed)
        distances = basis.distances.to(classifier) if basis.distances and classifier else None
        return verdicts_on(photos, basis.map, question.owners, classifier, state.judge, distances)
