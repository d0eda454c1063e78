"""The input formats. Each module says whether a path is its kind, and lists the samples there."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from fecam_cli.data.folders import expecting
from fecam_cli.data.readers import class_folders, lists
from fecam_cli.data.samples import Sample
from fecam_cli.settings import Settings

# Modules of this package, in the order in which they are asked.
READERS = ("numbered", "meta_lists", "lists", "parquet", "shards", "list_folder")


class Reader(Protocol):
    """What a module of this package defines.

    One that reads tables also has `TAKES`: the settings that name their columns.
    """

    NAME: str  # completes "read as …"
    LAYOUT: str  # shown with any `LayoutError`

    def matches(self, path: Path) -> bool:
        """Return whether the path looks like this format."""

    def read(self, path: Path, settings: Settings) -> list[Sample]:
        """Return the samples at the path, or none to leave it to the default reader."""


def find_reader(path: Path) -> Reader | None:
    """Return the first of `READERS` that matches the path, if any does."""
    readers = (cast(Reader, import_module(f"{__name__}.{name}")) for name in READERS)
    return next((reader for reader in readers if reader.matches(path)), None)


def read_samples(path: Path, settings: Settings) -> tuple[list[Sample], Reader]:
    """Return the samples at a path, and the reader that found them.

    Where none of `READERS` finds any, a folder is read as class folders and a file as a list.
    """
    if reader := find_reader(path):
        with expecting(reader.LAYOUT):
            if samples := reader.read(path, settings):
                return samples, reader
    default: Reader = class_folders if path.is_dir() else lists
    with expecting(default.LAYOUT):
        return default.read(path, settings), default
