"""Images with numbered tables beside them: the layout that CUB-200-2011 made common."""

from pathlib import Path

from fecam_cli.data.folders import LayoutError, class_name
from fecam_cli.data.readers.lists import resolve_path
from fecam_cli.data.samples import Sample
from fecam_cli.data.text import read_lines
from fecam_cli.settings import Settings

NAME = "numbered tables"
LAYOUT = "images/<class>/<image>\nimages.txt and train_test_split.txt"
SPLITS = {"1": "train", "0": "test"}


def read_pairs(table: Path, separator: str) -> list[tuple[str, str]]:
    """Return the rows of a table of two columns."""
    if not table.is_file():
        raise LayoutError(f"{table} is missing")
    return [line.partition(separator)[::2] for line in read_lines(table)]


def matches(path: Path) -> bool:
    tables = (path / "images.txt").is_file() and (path / "train_test_split.txt").is_file()
    return tables and (path / "images").is_dir()


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the images that images.txt numbers, each in the class of its folder."""
    files = dict(read_pairs(path / "images.txt", " "))
    flags = dict(read_pairs(path / "train_test_split.txt", " "))
    if not (path / "images").is_dir():
        raise LayoutError(f"{path / 'images'} is missing")
    if not files:
        raise LayoutError(f"{path / 'images.txt'} is empty")
    samples = []
    for number, file in files.items():
        folder = class_name(file.rpartition("/")[0])
        split = SPLITS.get(flags.get(number, ""))
        if not folder or split is None:
            raise LayoutError(f"the tables in {path} give image {number} no folder or no split")
        image = resolve_path(file, path / "images")[1]
        samples.append(Sample(f"images/{file}", image, folder, split))
    return samples
