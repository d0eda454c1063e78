"""From rows of a feature store to each class's moments, in bounded memory."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from fecam_cli import progress
from fecam_cli.data.protocol import Indices, Listing
from fecam_cli.errors import FecamError, some
from fecam_cli.methods.backend import Backend, in_groups
from fecam_cli.methods.formula import Space
from fecam_cli.methods.moments import Moments, measure, merge_exactly
from fecam_cli.records import Task
from fecam_cli.store.features import BLOCK_ROWS, SplitFile
from fecam_cli.store.stats import NO_IMAGES, Fingerprints


class Share(NamedTuple):
    """The rows that one task takes from one class."""

    task: int
    name: str
    rows: Indices


class Measured(NamedTuple):
    task: int
    name: str
    moments: Moments
    fingerprints: Fingerprints


def shares(train: Listing, tasks: Sequence[Task], first: int = 0) -> list[Share]:
    """Those of the tasks from `first` on."""
    found = [
        Share(index, name, train.rows(task, name))
        for index, task in enumerate(tasks[first:], start=first)
        for name in task.classes
    ]
    if empty := [share.name for share in found if not len(share.rows)]:
        raise FecamError(f"the features lack {some(empty)}: plan anew with `fecam fit --force`")
    return found


def measure_shares(
    split: SplitFile, wanted: Sequence[Share], space: Space, backend: Backend
) -> Iterator[Measured]:
    width, prints = split.about.source.width, split.column("fingerprints")

    def finish(share: Share, head: Moments) -> Measured:
        """Merge in the rows beyond the first block, which few classes have."""
        blocks = split.blocks(share.rows[BLOCK_ROWS:])
        rest = (measure([(share.name, block)], space, backend)[0] for block in blocks)
        images = NO_IMAGES if prints is None else prints[share.rows]
        return Measured(share.task, share.name, reduce(merge_exactly, rest, head), images)

    def work(group: list[Share]) -> list[Measured]:
        heads = [(share.name, split.features(share.rows[:BLOCK_ROWS])) for share in group]
        return list(map(finish, group, measure(heads, space, backend)))

    longest = min(BLOCK_ROWS, max((len(share.rows) for share in wanted), default=1))
    size = max(1, backend.group_size(width) * width // max(width, longest))
    with progress.track("Measuring", len(wanted), "classes") as advance:
        for group in backend.map(work, in_groups(wanted, size), width):
            advance(len(group))
            yield from group
