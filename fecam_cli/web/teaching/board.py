"""All that the page shows of the photos and the classes. Its fields are the keys of the JSON."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from natsort import natsorted, ns

from fecam_cli.run.changes import Added
from fecam_cli.run.moving import Outside, Target
from fecam_cli.run.placing import Reason, Verdict
from fecam_cli.run.reviewing import FEWEST_PHOTOS
from fecam_cli.run.taught import Taught
from fecam_cli.web.teaching.heap import Origin, Photo, Snapshot

FEWEST_TESTED = 10


class Tile(NamedTuple):
    id: str
    name: str
    guess: str | None = None  # the nearest class; for a taught photo, another that it looks like
    is_deletable: bool = False  # it was uploaded, and is not taught


@dataclass(frozen=True)
class Group:
    """Photos that are not taught yet, and for which the same is proposed."""

    kind: str  # "new", "unsure", "class", "none" or "unread"
    name: str  # of the class, or the number of a new group
    photos: list[Tile]


@dataclass(frozen=True, kw_only=True)
class TaughtClass:
    name: str
    size: int  # including the photos that cannot be shown
    photos: list[Tile]  # the suspects first
    accuracy: float | None = None
    tested: int = 0
    needs_more: bool = False
    confused_with: dict[str, int] = field(default_factory=dict)
    indistinct_from: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Board:
    version: int = 0
    edits: int = 0  # it rises when the classes change, and not when more photos are read
    groups: list[Group] = field(default_factory=list)
    classes: list[TaughtClass] = field(default_factory=list)
    counter_examples: TaughtClass | None = None
    left_out: list[tuple[str, str]] = field(default_factory=list)  # files, each with the reason
    copies: int = 0  # files that are not shown, as another has the same photo
    is_reviewed: bool = True  # the classes' figures are of their present photos


class Review(NamedTuple):
    """What cross-validation has found of one state of the run."""

    of: Taught
    classes: dict[str, Added]
    suspects: dict[tuple[int, str], str]  # what a photo looks like, by its fingerprint and class


def _groups(shown: Mapping[int, Photo], verdicts: Mapping[int, Verdict]) -> list[Group]:
    """Return the groups, with those first that most need a person."""
    new, proposed = defaultdict[int, list[Tile]](list), defaultdict[str, list[Tile]](list)
    unsure, of_no_class = [], []
    for fingerprint, verdict in verdicts.items():
        if fingerprint not in shown:
            continue
        photo = shown[fingerprint]
        tile = Tile(photo.id, photo.name, verdict.label, photo.origin is Origin.UPLOADED)
        if verdict.group:
            new[verdict.group].append(tile)
        elif verdict.reason is Reason.SURE:
            proposed[str(verdict.label)].append(tile)
        elif verdict.reason is Reason.UNSURE:
            unsure.append(tile)
        elif verdict.reason is Reason.NO_CLASS:
            of_no_class.append(tile)
    groups = [Group("new", str(number), new[number]) for number in sorted(new)]
    groups.append(Group("unsure", "", sorted(unsure, key=lambda tile: tile.guess or "")))
    groups += [Group("class", n, proposed[n]) for n in natsorted(proposed, alg=ns.IGNORECASE)]
    return [*groups, Group("none", "", of_no_class)]


def _taught_class(name: str, size: int, tiles: list[Tile], found: Added | None) -> TaughtClass:
    found = found or Added(name, 0, 0, size)
    if found.tested < min(FEWEST_TESTED, size / 2):  # the index has just a few of its photos
        found = Added(name, 0, 0, size, needs_more=size < FEWEST_PHOTOS)
    return TaughtClass(
        name=name,
        size=max(size, len(tiles)),
        photos=sorted(tiles, key=lambda tile: tile.guess is None),
        accuracy=found.accuracy,
        tested=found.tested,
        needs_more=found.needs_more,
        confused_with=found.confused_with,
        indistinct_from=found.indistinct_from,
    )


def lay_out(
    heap: Snapshot,
    verdicts: Mapping[int, Verdict],
    state: Taught,
    owners: Mapping[int, Target],
    wishes: Mapping[str, Target],
    review: Review,
) -> Board:
    """Return the board. `owners` has the place of each taught photo, once all `wishes` are met."""
    taught, unread = defaultdict[Target, list[Tile]](list), list[Tile]()
    shown, seen, copies = dict[int, Photo](), set[int](), 0
    for photo in heap.photos.values():
        reading, is_in_heap = heap.readings.get(photo.id), photo.origin is not Origin.INDEX
        if reading is None:
            wish = wishes.get(photo.id, Outside.UNTAUGHT)
            if is_in_heap and photo.id not in heap.faults:
                tiles = unread if wish is Outside.UNTAUGHT else taught[wish]
                tiles.append(Tile(photo.id, photo.name))
        elif reading.fingerprint in seen:
            copies += is_in_heap
        else:
            seen.add(reading.fingerprint)
            owner = owners.get(reading.fingerprint)
            if owner is None:
                shown[reading.fingerprint] = photo
            else:
                looks_like = review.suspects.get((reading.fingerprint, str(owner)))
                taught[owner].append(Tile(photo.id, photo.name, looks_like))

    classifier, sizes, none = state.classifier, {}, taught.pop(Outside.NO_CLASS, [])
    if classifier:
        sizes = dict(zip(classifier.names, map(int, classifier.centres.counts), strict=True))
    names = natsorted({*sizes, *map(str, taught)}, alg=ns.IGNORECASE)
    counter_examples = len(classifier.counter_examples) if classifier else 0
    broken = [(p.name, heap.faults[p.id]) for p in heap.photos.values() if p.id in heap.faults]
    groups = [*_groups(shown, verdicts), Group("unread", "", unread)]
    return Board(
        groups=[group for group in groups if group.photos],
        classes=[
            _taught_class(n, sizes.get(n, 0), taught[n], review.classes.get(n)) for n in names
        ],
        counter_examples=_taught_class("", counter_examples, none, None),
        left_out=[*broken, *heap.passed_over.items()],
        copies=copies,
    )
