"""Lists on the command line: values with commas between them, and paths from a pipe."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fecam_cli.errors import FecamError, UsageError
from fecam_cli.settings import FIELDS, Settings, flag

STANDARD_INPUT = Path("-")


def with_piped_paths(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield these paths, and for "-" one from each line of standard input, as it comes."""
    yield from (path for path in paths if path != STANDARD_INPUT)
    if STANDARD_INPUT in paths:
        # A reader of its own, as a thread that waits in `sys.stdin` would crash Python's exit.
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            for line in stream:
                yield from _paths_in(line)


def _paths_in(line: bytes) -> Iterator[Path]:
    """Yield the path on a line as `find`, `dir` or a spreadsheet writes it."""
    if b"\0" in line:
        raise FecamError(
            "standard input has a zero byte, as UTF-16 and `find -print0` write",
            "give one path on each line, in UTF-8",
        )
    for text in map(os.fsdecode, line.removeprefix(b"\xef\xbb\xbf").splitlines()):
        if trimmed := text.strip().strip('"'):
            yield Path(text if os.path.lexists(text) else trimmed)


def split_list(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def seed_list(text: str | None) -> list[int]:
    if not all(word.isdecimal() for word in split_list(text)):
        raise UsageError(f"--seeds must be whole numbers with commas, such as 1,2,3, not '{text}'")
    return list(dict.fromkeys(map(int, split_list(text))))


def value_list(name: str, text: str) -> list[Any]:
    """Return the values in a list for one setting, each checked as its flag would be."""
    try:
        values = list(map(FIELDS[name]["rule"].kind, split_list(text)))
    except ValueError:
        values = []
    if not values:
        raise UsageError(f"{flag(name)} must be values with commas, such as 1,3,10, not '{text}'")
    return list(dict.fromkeys(getattr(Settings(**{name: value}), name) for value in values))
