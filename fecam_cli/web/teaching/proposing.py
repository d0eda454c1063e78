"""Proposals that follow each correction at once, while the run is still being written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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


class Proposer:
    """Keeps the last proposals and their map, and renews only what a change has outdated."""

    def __init__(self) -> None:
        self._last, self._inputs = Proposed(), object()
        self._heap: Snapshot | None = None
        self._photos = PhotoIndex()
        self._map: HeapMap | None = None
        self._distances: FollowedDistances | None = None
        self._map_inputs, self._sizes_for_map = object(), np.zeros(2)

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
        inputs = (self._photos, epoch, saved.classifier is None, owners)
        if inputs != self._inputs:
            photos = {r.fingerprint: r for r in read.values() if r.fingerprint in moving}
            state = _once_saved(saved, moving, photos)
            verdicts = self._verdicts(state, owners, epoch) if len(self._photos) else {}
            self._last, self._inputs = (
                Proposed(state=state, owners=owners, verdicts=verdicts),
                inputs,
            )
        return self._last

    def _take_in(self, heap: Snapshot) -> None:
        if heap is self._heap:
            return
        ids = (p.id for p in heap.photos.values() if p.origin is not Origin.INDEX)
        found = {r.fingerprint: r for r in map(heap.readings.get, ids) if r}
        is_same_network = self._heap is not None and heap.network is self._heap.network
        if not is_same_network or sorted(found) != self._photos.fingerprints.tolist():
            self._photos = _as_index(found) if found else PhotoIndex()
        self._heap = heap

    def _verdicts(self, state: Taught, owners: dict[int, Target], epoch: int) -> dict[int, Verdict]:
        classifier, features, inputs = (
            state.classifier,
            self._photos.features,
            (self._photos, epoch),
        )
        sizes = np.array([classifier.centres.counts.sum() if classifier else 0, len(state.names)])
        is_alike = np.allclose(sizes, self._sizes_for_map, rtol=GROWTH)
        if self._map is None or inputs != self._map_inputs or not is_alike:
            self._map = HeapMap.of(features, classifier)
            self._distances = FollowedDistances(features, classifier) if classifier else None
            self._map_inputs, self._sizes_for_map = inputs, sizes
        distances = self._distances.to(classifier) if self._distances and classifier else None
        return verdicts_on(self._photos, self._map, owners, classifier, state.judge, distances)
