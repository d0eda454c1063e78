"""What stands behind the page: a run, a heap of photos, and the board that follows both.

Three threads work here. One reads photos (`Heap`), one changes the run (`Jobs`), and this module's
renews the board. All that lasts is in the run, so several tabs and a restart show the same.
"""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError
from fecam_cli.progress import Progress
from fecam_cli.run.answers import file_version
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.embedder import Embedder
from fecam_cli.run.moving import Target
from fecam_cli.run.reviewing import review_classes
from fecam_cli.run.run import Run
from fecam_cli.run.taught import Taught
from fecam_cli.settings import Settings
from fecam_cli.web.teaching.board import Board, Review, lay_out
from fecam_cli.web.teaching.heap import Heap, Origin, Snapshot
from fecam_cli.web.teaching.jobs import Jobs, Outcome
from fecam_cli.web.teaching.proposing import Proposed, Proposer

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS, SECONDS_BETWEEN_SCANS, SECONDS_BETWEEN_BOARDS = 0.5, 3.0, 1.5
PATIENCE = 10  # work that is repeated unasked waits this many times as long as it took


@dataclass(frozen=True, kw_only=True)
class OpenJob:
    id: int
    kind: str
    title: str
    seconds: int  # since it began
    progress: Progress | None
    is_to_stop: bool


@dataclass(frozen=True, kw_only=True)
class Status:
    """What the page asks for every second."""

    version: int  # of the board
    photos: int
    unread: int
    has_network: bool
    undo: str | None
    redo: str | None
    problem: str | None
    jobs: list[OpenJob]
    outcomes: list[Outcome]


class Shown(NamedTuple):
    """What the board was made of."""

    heap: Snapshot
    saved: Taught
    proposed: Proposed


class Workbench:
    """A context manager, whose end waits until every change that was asked for is saved."""

    def __init__(self, run_dir: Path, folder: Path | None, **settings: Any) -> None:
        self.directory, self.folder = RunDirectory(run_dir.absolute()), folder
        self._wake, self._is_closed = threading.Event(), False
        self.jobs = Jobs(self._wake.set, self._review_classes)
        # A network's flags begin a classifier. They are not repeated, as `improve` may change it.
        self._network = Settings(**settings).without("checkpoint").given("network", "int8")
        others = {name: value for name, value in settings.items() if name not in self._network}
        self.run = Run(run_dir, on_progress=self.jobs.note_progress, wording=str, **others)
        self.heap = Heap(
            folder and folder.absolute(), self.directory, self._embedder, self._wake.set
        )

        self.saved, self.board = Taught(), Board()
        self.shown = Shown(self.heap.now, self.saved, Proposed())
        self._proposer, self._review = Proposer(), Review(self.saved, {}, {})
        self._files: object = None  # the versions of those that `saved` was read from
        self._taught_files: list[Path] = []
        self._epoch = 0  # counts the changes to the run that no wish of the page has foretold
        self._laid_out: object = None  # all that the board was made of
        self._next_scan = self._next_board = 0.0
        self._problem: str | None = None
        self._has_had_a_network = False
        self._thread = threading.Thread(target=self._keep_following, daemon=True)

    def __enter__(self) -> Self:
        self._renew()  # what is wrong from the start is an error of the command
        for each in (self.heap, self.jobs, self._thread):
            each.start()
        return self

    def __exit__(self, *_: object) -> None:
        for job in self.jobs.open:
            job.is_to_stop = job.kind in ("improve", "bundle")
        self.jobs.close()
        self._is_closed = True
        self._wake.set()
        self.heap.close()
        self._thread.join()

    def network_settings(self) -> Mapping[str, Any]:
        """Return the flags that name a network, while they still have a say."""
        return {} if self.saved.classifier and self._has_had_a_network else self._network

    def status(self) -> Status:
        jobs, outcomes, heap = self.jobs.open, self.jobs.outcomes, self.heap.now
        return Status(
            version=self.board.version,
            photos=sum(each.origin is not Origin.INDEX for each in heap.photos.values()),
            unread=sum(each.origin is not Origin.INDEX for each in heap.unread()),
            has_network=heap.network is not None,
            undo=self.saved.undo,
            redo=self.saved.redo,
            problem=self._problem or self.heap.problem,
            jobs=[
                OpenJob(
                    id=job.id,
                    kind=job.kind,
                    title=job.title,
                    seconds=round(time.monotonic() - job.began) if job.began else 0,
                    progress=job.progress,
                    is_to_stop=job.is_to_stop,
                )
                for job in jobs
            ],
            outcomes=outcomes,
        )

    def scan_soon(self) -> None:
        self._next_scan = 0.0
        self._wake.set()

    def _embedder(self, photos: Samples) -> Embedder:
        embedder = self.run.embedder(photos, **self.network_settings())
        self._has_had_a_network = True
        return embedder

    def _keep_following(self) -> None:
        while not self._is_closed:
            self._wake.wait(SECONDS_BETWEEN_LOOKS)
            self._wake.clear()
            try:
                self._renew()
                self._problem = None
            except Exception as error:  # the page shows it, and its cause may pass
                if str(error) != self._problem:
                    log.error("%s", error, exc_info=not isinstance(error, FecamError | OSError))
                self._problem = str(error)

    def _renew(self) -> None:
        """Bring the board up to date with the run, the heap and the changes that are under way."""
        jobs = self.jobs.open
        ended = [job for job in jobs if job.outcome]
        wishes = {k: v for job in jobs if job not in ended for k, v in job.wishes.items()}
        try:
            has_changed = self._read_run(is_saving=any(job.wishes for job in jobs))
            began = time.monotonic()
            if began >= self._next_scan and not wishes:
                self.heap.scan(self._taught_files)
                self._next_scan = _next_time(began, SECONDS_BETWEEN_SCANS)
            self.heap.follow(self.saved.network)

            heap, began = self.heap.now, time.monotonic()
            if self._is_time_to_show(heap, has_changed, is_correcting=bool(wishes)):
                self._lay_out(heap, wishes)
                self._next_board = _next_time(began, SECONDS_BETWEEN_BOARDS)
            else:
                self._lay_out(self.shown.heap, wishes)
        finally:
            self.jobs.retire(ended)
            self.jobs.release(jobs)

    def _is_time_to_show(self, heap: Snapshot, has_run_changed: bool, is_correcting: bool) -> bool:
        """Return whether the board is to take in newly read photos, which needs a new map."""
        if heap is self.shown.heap:
            return False
        if heap.network is not self.shown.heap.network or not any(heap.unread()):
            return True
        return not is_correcting and (has_run_changed or time.monotonic() >= self._next_board)

    def _read_run(self, is_saving: bool) -> bool:
        """Read the run again if its files have changed, and return whether they have."""
        run = self.directory
        files = tuple(map(file_version, (run.stats, run.index, run.toml, run.history)))
        if files == self._files:
            return False
        self.saved, self._files = self.run.taught(), files
        self._taught_files = list(filter(None, self.saved.index.last_seen().values()))
        if not is_saving:
            self._epoch += 1
            self._next_scan = 0.0
        return True

    def _lay_out(self, heap: Snapshot, wishes: Mapping[str, Target]) -> None:
        review, before = self._review, self.shown.proposed
        now = self._proposer.propose(heap, self.saved, self._epoch, wishes)
        self.shown = Shown(heap, self.saved, now)
        is_reviewed = review.of is self.saved and not wishes
        inputs = (heap, now, wishes, review, is_reviewed)
        if inputs != self._laid_out:
            board = lay_out(heap, now.verdicts, now.state, now.owners, wishes, review)
            self._laid_out = inputs
            self.board = replace(
                board,
                version=self.board.version + 1,
                edits=self.board.edits + (now.owners != before.owners),
                is_reviewed=is_reviewed,
            )

    def _review_classes(self) -> None:
        """Cross-validate the classes. That takes five fits, so it waits for a pause."""
        saved = self.saved
        if self._review.of is saved:
            return
        try:
            self._review = _review_of(saved)
        except Exception:  # the thread must go on saving changes
            log.exception("cannot test the classes")
            self._review = Review(saved, {}, {})
        self._wake.set()


def _review_of(saved: Taught) -> Review:
    found = review_classes(saved.classifier, saved.index) if saved.classifier else []
    fingerprints = saved.index.fingerprints.tolist()
    in_file = {str(saved.index.file(row)): each for row, each in enumerate(fingerprints)}
    suspects = {
        (in_file[suspect.path], str(each.label)): suspect.looks_like
        for each in found
        for suspect in each.suspects
        if suspect.path in in_file
    }
    return Review(saved, {str(each.label): each for each in found}, suspects)


def _next_time(began: float, least_seconds: float) -> float:
    """Return when to repeat some work that `began` then, and has just ended."""
    now = time.monotonic()
    return now + max(least_seconds, PATIENCE * (now - began))
