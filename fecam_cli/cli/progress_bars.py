"""Progress on standard error: a bar on a terminal, otherwise a plain line now and then."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

from fecam_cli.progress import Progress

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20


class _JobDisplay:
    """Shows the progress of one job."""

    def __init__(self, start: Progress) -> None:
        self._done_at_start = start.done
        self._began = self._last_line = time.monotonic()
        self._bar: Any = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from rich import progress
            from rich.console import Console

            title = progress.TextColumn(start.job, markup=False)
            columns = title, progress.BarColumn(), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task(self._describe(start), total=start.total)
            self._bar.start()

    def _describe(self, now: Progress) -> str:
        rate = (now.done - self._done_at_start) / max(time.monotonic() - self._began, 1e-9)
        left = timedelta(seconds=round(max(now.total - now.done, 0) / rate)) if rate else "?"
        return f"{now.done:,}/{now.total:,} {now.unit}, {rate:,.1f} {now.unit}/s, {left} left"

    def show(self, now: Progress) -> None:
        if self._bar and now.ended:
            self._bar.stop()
        elif self._bar:
            self._bar.update(self._task, completed=now.done, description=self._describe(now))
        elif not now.ended and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: %s", now.job, self._describe(now))


class ProgressBars:
    """The command line's `on_progress`. One job may run within another."""

    def __init__(self) -> None:
        self._displays: dict[str, _JobDisplay] = {}

    def __call__(self, progress: Progress) -> None:
        if progress.job not in self._displays:
            self._displays[progress.job] = _JobDisplay(progress)
        self._displays[progress.job].show(progress)
        if progress.ended:
            del self._displays[progress.job]
