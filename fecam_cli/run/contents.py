"""What a run holds at one moment: its headers, its open files, and any damage to them."""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from fecam_cli.data.splits import SPLITS
from fecam_cli.errors import FecamError, UsageError, some
from fecam_cli.run.directory import Run
from fecam_cli.run.history import History
from fecam_cli.run.request import Request, relocated
from fecam_cli.store.checkpoint import read_checkpoint_header
from fecam_cli.store.features import (
    FeaturesHeader,
    FeatureStore,
    Splits,
    store_exists,
    write_store,
)
from fecam_cli.store.files import DamagedFileError
from fecam_cli.store.forgotten import Forgotten, read_forgotten
from fecam_cli.store.parts import Parts
from fecam_cli.store.stats import StatsFile
from fecam_cli.store.transaction import Transaction, transaction

log = logging.getLogger(__name__)

Value = TypeVar("Value")


def open_stats(run: Run) -> StatsFile:
    if not run.stats.exists():
        raise FecamError(
            f"{run.stats} is missing: make it with `fecam fit`, or from photos with `fecam add`"
        )
    return StatsFile(run.stats)


class Contents(ExitStack):
    """A file that is missing or damaged reads as `None`."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        run = self.run = request.run
        self.history = History(run.history)
        self.damage: dict[Path, DamagedFileError] = {}
        self.backbone = self.moved(self._read(run.backbone, read_checkpoint_header))
        self.training = self.moved(self._read(run.training, read_checkpoint_header))
        self.stats_file = self._read(run.stats, lambda path: self.enter_context(StatsFile(path)))
        self.stats = self.moved(self.stats_file.header if self.stats_file else None)

        named = request.settings.features or (self.stats and self.stats.settings.get("features"))
        self.folder = Path(named or run.features)  # of the feature store
        self.owns_store = run.owns(self.folder)
        self.is_shared = bool(named) and not self.owns_store  # a link is not, as it may be scratch
        self.has_store = store_exists(self.folder)  # even a damaged one
        self.parts = Parts(self.folder)
        self.job = self._read(self.folder, lambda _: self.parts.job())
        self.store = self._read(self.folder, self._open_store) if self.has_store else None

    def _open_store(self, folder: Path) -> FeatureStore:
        return self.enter_context(FeatureStore(folder))

    def _read(self, path: Path, read: Callable[[Path], Value]) -> Value | None:
        try:
            return read(path) if path.exists() else None
        except DamagedFileError as error:
            self.damage[path] = error
            for each in filter(None, (error, error.__cause__)):  # or they keep the file open
                traceback.clear_frames(each.__traceback__)
            return None

    def moved(self, header: Value) -> Value:
        """A header whose paths into the run directory lead to where that is now."""
        if (found := header) is None:
            return header
        fields: Any = {
            name: relocated(self.run, getattr(found, name), "features")
            for name in ("given", "settings")
        }
        return replace(found, **fields)  # type: ignore[type-var]

    def require_stats(self) -> StatsFile:
        """The open classifier file, or else the error that says why there is none."""
        return self.stats_file or self.enter_context(open_stats(self.run))

    def check_output(self, path: Path) -> None:
        """Refuse an output that would land on a file of the run, or on one of its inputs."""
        inputs = list(self.stats.settings.values()) if self.stats else []
        inputs += [self.stats.source.file, *self.stats.source.other_files] if self.stats else []
        is_input = path.is_file() and str(path.resolve()) in inputs
        if is_input or self.run.is_reserved(path):
            raise UsageError(f"{path} belongs to the run: choose another name for the output")

    @property
    def is_blank(self) -> bool:
        """Whether no stage has left anything, so that defaults cannot displace a user's work."""
        return not (self.damage or self.stats or self.has_store or self.job or self.backbone)

    @property
    def added(self) -> list[str]:
        """The classes that `add` has taught."""
        return list(self.stats.added) if self.stats else []

    @property
    def backbone_is_in_history(self) -> bool:
        """Whether the classifier's backbone was retrained, and only `undo` can bring it back."""
        network = self.stats and self.stats.source.network
        if not network or (self.backbone and self.backbone.weights == network.weights):
            return False
        earlier = map(read_checkpoint_header, self.history.done.copies_of(self.run.backbone))
        return any(header.weights == network.weights for header in earlier)

    @cached_property
    def forgotten(self) -> Forgotten:
        return read_forgotten(self.run.forgotten)

    @property
    def unrecorded(self) -> bool:
        """Whether classes may have been forgotten with no record of which, as in version 0.1."""
        if (stats := self.stats) is None or stats.unrecorded is not None:
            return bool(stats and stats.unrecorded)
        if not (stats.edited and stats.features):
            return False
        if stats.features != stats.source.identity:  # its store was purged
            return True
        if self.store and self.store.header.identity == stats.features:
            return bool(self._lacking(self.store.train.samples.by_class))
        return not self.owns_store

    def _lacking(self, names: Iterable[str]) -> set[str]:
        tasks = self.stats.tasks + self.stats.pending if self.stats else []
        return set(names).difference(*(task.classes for task in tasks))

    def forgotten_among(self, names: Sequence[str], aloud: bool = False) -> frozenset[str]:
        """The classes of some data that must stay out of the run."""
        lacking = self._lacking(names) if self.unrecorded else set()
        if len(lacking) == len(names):  # other data altogether
            lacking = set()
        gone = frozenset(name for name in names if name in lacking or self.forgotten.excludes(name))
        if gone and aloud:
            log.warning(
                "leaving out the data's samples of %s, which %s forgotten: "
                "such a class has only what `add` teaches it",
                some(sorted(gone)),
                "may have been" if lacking else "was" if len(gone) == 1 else "were",
            )
        return gone

    @property
    def store_files(self) -> list[Path]:
        """The files of the feature store, if it is whole and the run's own."""
        return [self.folder / f"{split}.h5" for split in SPLITS if self.store and self.owns_store]

    @contextmanager
    def changing(
        self,
        step: str | None = None,
        files: Sequence[Path] = (),
        marks: Iterable[str] = (),
        new: Sequence[Path] = (),
    ) -> Iterator[Transaction]:
        """A transaction on the run. A `step` leaves the classifier and these files to `undo`.

        That also removes the `new` files, which the command has written already. The run's files
        are closed as the block ends, since Windows replaces none that is open.
        """
        run = self.run
        step = None if run.has_stepped else step  # a command's first step covers its later stages
        with transaction(run.root) as change:
            if step:
                before = self.stats.added.values() if self.stats else ()
                self.history.record(
                    change, step, sorted({*before, *marks}), [run.stats, *files], new
                )
            yield change
            self.close()
        if step:
            run.has_stepped = True
            log.info("`fecam undo` takes back %s", step)

    def replace_store(self, header: FeaturesHeader, splits: Splits) -> FeaturesHeader:
        """Write the feature store. One that added images cannot join is a step for `undo`."""
        network = self.stats and self.stats.source.network
        strands = (
            self.added and self.store and network and not network.is_same_as(header.source.network)
        )
        step = "the change of features" if strands else None
        own = self.owns_store
        with self.changing(step, self.store_files) if own else transaction(self.folder) as change:
            header = write_store(change, self.folder, header, splits)
            self.close()
        log.info("Wrote %s: %s", self.folder, header.describe())
        return header
