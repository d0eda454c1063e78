"""Patterns such as shard-{000..009}.tar, which name several files as a shell would."""

import os
from pathlib import Path

from fecam_cli.errors import FecamError

MOST_FILES = 1_000_000


def is_pattern(path: Path) -> bool:
    """Return whether a path stands for several files. One that exists means itself."""
    if "{" not in str(path) or os.path.lexists(path):
        return False
    return "{" in str(path.relative_to(pattern_folder(path)))


def pattern_folder(pattern: Path) -> Path:
    """Return the innermost folder of a pattern that exists. Its name may have braces of its own."""
    return next(filter(os.path.isdir, pattern.parents), pattern.parents[-1])


def expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that a pattern names, each once. All of them must exist."""
    import bracex

    folder, files = pattern_folder(pattern), dict[Path, None]()
    try:
        for name in bracex.iexpand(pattern.relative_to(folder).as_posix(), limit=MOST_FILES):
            if not os.path.isfile(folder / name):  # noqa: PTH113 (Path's own may raise)
                raise FecamError(
                    f"{folder / name} does not exist",
                    f"check the pattern {pattern}. A range such as {{000..009}} includes both ends",
                )
            files[folder / name] = None
    except bracex.ExpansionLimitException:
        raise FecamError(
            f"{pattern} names more than {MOST_FILES:,} files", "check its range"
        ) from None
    return list(files)
