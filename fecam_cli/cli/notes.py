"""Notes, warnings and errors on standard error."""

import logging
import sys

from fecam_cli.wording import Wording


class _Notes(logging.Handler):
    """Writes to whatever standard error is by then, which a progress bar may have wrapped."""

    def __init__(self) -> None:
        super().__init__()
        self.wording: Wording = str

    def emit(self, record: logging.LogRecord) -> None:
        from fecam_cli.report.formats import printable

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        lines = (prefix + self.wording(record.getMessage())).split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)


NOTES = _Notes()
