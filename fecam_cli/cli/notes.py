"""Notes, warnings and errors on standard error."""

import logging
import sys
from collections.abc import Callable


class _Notes(logging.Handler):
    """Writes to whatever standard error is by then, which a progress bar may have wrapped."""

    addressed: Callable[[str], str] = str  # adds the run directory to the commands in a note

    def emit(self, record: logging.LogRecord) -> None:
        from fecam_cli.report.formats import printable

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        lines = (prefix + self.addressed(record.getMessage())).split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


NOTES = _Notes()
