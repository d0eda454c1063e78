"""The page's changes to the run, which one thread makes in the order in which they were asked."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from fecam_cli.errors import FecamError, first_line
from fecam_cli.evaluation.caveats import collecting_warnings
from fecam_cli.progress import Progress
from fecam_cli.run.moving import Target

log = logging.getLogger(__name__)

MOST_OUTCOMES = 50  # that are kept for the pages to see
IDLE_SECONDS = 1.0


class _Stopped(BaseException):
    """Ends a job at its next report of progress."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    id: int  # of the job
    kind: str
    is_done: bool  # or else it has failed
    text: str
    warnings: list[str]


@dataclass(kw_only=True, eq=False)
class Job:
    kind: str  # the name of its route
    title: str  # such as "Saving"
    work: Callable[[], str]  # returns what it has done, as a sentence
    wishes: dict[str, Target] = field(default_factory=dict)  # where photos go, by their ids
    id: int = 0
    began: float | None = None
    progress: Progress | None = None
    is_released: bool = False
    is_to_stop: bool = False
    outcome: Outcome | None = None


class Jobs:
    """The queue. The board's thread has to `release` a job, and in the end to `retire` it.

    So new proposals need not share the cores with the saving that they run ahead of, and a job
    stays among the `open` ones until the board shows its result.
    """

    def __init__(self, on_change: Callable[[], None], when_idle: Callable[[], None]) -> None:
        self.open: list[Job] = []  # both lists are replaced, and never changed
        self.outcomes: list[Outcome] = []
        self._on_change, self._when_idle = on_change, when_idle
        self._changed, self._ids = threading.Condition(), count(1)
        self._running: Job | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._keep_working, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Return once every job that was asked for has ended."""
        with self._changed:
            self._is_closed = True
            self.release(self.open)
            self._changed.notify()
        self._thread.join()

    def submit(self, job: Job) -> int:
        with self._changed:
            job.id = next(self._ids)
            self.open = [*self.open, job]
            self._changed.notify()
        self._on_change()
        return job.id

    def release(self, jobs: list[Job]) -> None:
        with self._changed:
            if not all(job.is_released for job in jobs):
                for job in jobs:
                    job.is_released = True
                self._changed.notify()

    def retire(self, ended: list[Job]) -> None:
        with self._changed:
            outcomes = [job.outcome for job in ended if job.outcome]
            self.outcomes = [*self.outcomes, *outcomes][-MOST_OUTCOMES:]
            self.open = [job for job in self.open if job not in ended]

    def note_progress(self, progress: Progress) -> None:
        """The `on_progress` of the run. Only jobs report any."""
        job = self._running
        if job and threading.current_thread() is self._thread:
            job.progress = None if progress.ended else progress
            if job.is_to_stop and not progress.ended:
                raise _Stopped

    def _next(self) -> Job | None:
        return next((job for job in self.open if job.is_released and not job.outcome), None)

    def _keep_working(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next() or self._is_closed, IDLE_SECONDS)
                job = self._running = self._next()
            if job:
                job.began = time.monotonic()
                job.outcome = _outcome_of(job)
                self._on_change()
            elif self._is_closed:
                return
            elif not self.open:
                self._when_idle()


def _outcome_of(job: Job) -> Outcome:
    with collecting_warnings() as warnings:
        try:
            is_done, text = True, job.work()
        except _Stopped:
            is_done, text = True, "Stopped. The classifier is as it was, and finished work is kept."
        except (FecamError, OSError) as error:
            is_done, text = False, str(error)
        except Exception as error:  # the page must not wait for ever
            log.exception("this is a fault in fecam")
            is_done, text = False, f"{first_line(error)}: the terminal has the details"
    return Outcome(id=job.id, kind=job.kind, is_done=is_done, text=text, warnings=warnings)
