"""Text files that people write: lists, class orders and settings."""

import logging
import unicodedata
from pathlib import Path

log = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """The text of a file saved as UTF-8, UTF-16 or Windows-1252."""
    from bs4 import UnicodeDammit  # slower to import than most commands are to run

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding == "windows-1252":
        log.info("%s is not UTF-8: reading it as Windows-1252", path)
    return decoded.unicode_markup or ""


def read_lines(path: Path) -> list[str]:
    """The lines that are neither empty nor comments, trimmed."""
    lines = (line.strip() for line in unicodedata.normalize("NFC", read_text(path)).splitlines())
    return [line for line in lines if line and not line.startswith("# ")]
