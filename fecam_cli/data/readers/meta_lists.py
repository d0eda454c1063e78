"""Class folders whose splits are listed beside them: the layout of Food-101."""

from pathlib import Path

from fecam_cli.data.folders import LayoutError
from fecam_cli.data.readers.class_folders import samples_below
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import SPLITS
from fecam_cli.data.text import read_lines
from fecam_cli.errors import some
from fecam_cli.settings import Settings

NAME = "class folders with lists of their splits"
LAYOUT = (
    "images/<class>/<image>\nmeta/train.txt and meta/test.txt, with <class>/<image> on each line"
)


def matches(path: Path) -> bool:
    return (path / "meta/train.txt").is_file() and (path / "images").is_dir()


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the images that the lists name, with or without their suffix."""
    by_name: dict[str, Sample] = {}
    for sample in samples_below(path / "images", path, "train"):
        name = sample.id.removeprefix("images/")
        by_name[name] = by_name[name.rpartition(".")[0]] = sample
    listed: dict[str, Sample] = {}
    for split in SPLITS:
        file = path / "meta" / f"{split}.txt"
        names = [line.replace("\\", "/") for line in read_lines(file)] if file.is_file() else []
        if split == "train" and not names:
            raise LayoutError(f"{file} is empty")
        if missing := [name for name in names if name not in by_name]:
            raise LayoutError(f"{file} names {some(missing, 3)}, which {path / 'images'} lacks")
        for sample in map(by_name.__getitem__, names):
            if listed.setdefault(sample.id, sample._replace(split=split)).split != split:
                raise LayoutError(f"{file} has {sample.id}, which is in another split too")
    return list(listed.values())
