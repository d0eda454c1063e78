"""The input formats. Each module says whether a path is its kind, and lists the samples there."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from fecam_cli.data.folders import expecting
from fecam_cli.data.readers import class_folders, lists
from fecam_cli.data.samples import Sample
from fecam_cli.settings import Settings

# Modules of this package, in the order in which they are asked.
READERS = ("numbered", "lists", "parquet", "shards", "list_folder")


class Reader(Protocol):
    """One that reads tables also has `TAKES`: the settings that name their columns."""

    NAME: str  # completes "read as …"
    LAYOUT: str  # shown with any `LayoutError`

    def matches(self, path: Path) -> bool: ...

    def read(self, path: Path, settings: Settings) -> list[Sample]: ...


def find_reader(path: Path) -> Reader | None:
    """The first reader that claims the path."""
    readers = (cast(Reader, import_module(f"{__name__}.{name}")) for name in READERS)
    return next((reader for reader in readers if reader.matches(path)), None)


def read_samples(path: Path, settings: Settings) -> tuple[list[Sample], Reader]:
    """The samples at a path. Where no other reader finds any, it is class folders or a list."""
    plain: Reader = class_folders if path.is_dir() else lists
    for reader in filter(None, (find_reader(path), plain)):
        with expecting(reader.LAYOUT):
            if samples := reader.read(path, settings):
                break
    return samples, reader
