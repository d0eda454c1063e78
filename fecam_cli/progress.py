"""Progress of long jobs, which goes to the callback of whoever started them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Progress:
    """How far one job has come. It is reported as it starts, as it advances and as it ends."""

    job: str  # such as "Reading"
    done: int
    total: int
    unit: str  # such as "images"
    ended: bool = False  # this is the job's last report, even if it failed


Callback = Callable[[Progress], None]

_callback: ContextVar[Callback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def reporting_to(callback: Callback | None) -> Iterator[None]:
    """Send the progress of the jobs that this thread runs within the block to `callback`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


@contextmanager
def track(job: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Report a job. The block calls the yielded function with each further amount of work done."""
    report = _callback.get()
    if report is None:
        yield lambda amount: None
        return
    progress = Progress(job, done, total, unit)

    def advance(amount: int) -> None:
        nonlocal progress
        progress = replace(progress, done=progress.done + amount)
        report(progress)

    report(progress)
    try:
        yield advance
    finally:
        report(replace(progress, ended=True))
