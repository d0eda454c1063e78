"""Plain lists that people write by hand: class orders and few-shot samples."""

import unicodedata
from pathlib import Path

from fecam_cli.errors import FecamError


def read_lines(path: Path) -> list[str]:
    """The lines that are neither empty nor comments, trimmed."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise FecamError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    lines = (line.strip() for line in unicodedata.normalize("NFC", text).splitlines())
    return [line for line in lines if line and not line.startswith("# ")]
