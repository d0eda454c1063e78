"""Text files that people write: lists, class orders and settings."""

import io
import logging
import re
import unicodedata
from pathlib import Path

log = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """Return the text of a file saved as UTF-8, UTF-16 or Windows-1252, with any line ends."""
    from bs4 import UnicodeDammit  # slower to import than most commands are to run

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding == "windows-1252":
        log.info("%s is not UTF-8: reading it as Windows-1252", path)
    return io.StringIO(decoded.unicode_markup, newline=None).read()


def read_lines(path: Path) -> list[str]:
    """Return a file's lines, trimmed, without empty ones and comments."""
    lines = (line.strip() for line in unicodedata.normalize("NFC", read_text(path)).splitlines())
    return [line for line in lines if line and not line.startswith("# ")]


def whole_number(text: str) -> str:
    """Return "7" for 007, 7.0 or 7e+00, as programs write numbers. Other text stays."""
    is_number = re.fullmatch(r"\d{1,15}(\.\d*)?([eE][-+]\d\d)?", text)
    return str(int(float(text))) if is_number and float(text).is_integer() else text
