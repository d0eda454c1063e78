"""Progress on standard error: a bar on a terminal, otherwise a plain line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20


@contextmanager
def track(job: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each further amount of work done."""
    start = last_line = time.monotonic()
    first = done

    def describe() -> str:
        rate = (done - first) / max(time.monotonic() - start, 1e-9)
        left = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
        return f"{done:,}/{total:,} {unit}, {rate:,.1f} {unit}/s, {left} left"

    def advance_plainly(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s", job, describe())

    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield advance_plainly
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn(job, markup=False), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task(describe(), total=total, completed=done)

        def advance_bar(amount: int) -> None:
            nonlocal done
            done += amount
            bar.update(line, completed=done, description=describe())

        yield advance_bar
