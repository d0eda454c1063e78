"""miniImageNet, in its class-incremental edition."""

import re
from pathlib import Path

from fecam_cli.data.builtin.base import Archive, Builtin
from fecam_cli.data.folders import LayoutError
from fecam_cli.data.readers.numbered import read_pairs
from fecam_cli.data.samples import Sample


def _has_tables(root: Path) -> bool:
    return (root / "split/train.csv").is_file()


def _matches(root: Path) -> bool:
    """Return whether the training table names files as miniImageNet does."""
    rows = read_pairs(root / "split/train.csv", ",") if _has_tables(root) else []
    return bool(rows) and re.fullmatch(r"n\d{16}\.jpg", rows[-1][0]) is not None


def _read(root: Path) -> list[Sample]:
    """Return the samples that split/train.csv and split/test.csv list."""
    tables = {
        split: read_pairs(root / f"split/{split}.csv", ",")[1:] for split in ("train", "test")
    }
    if set(dict(tables["train"]).values()) != set(dict(tables["test"]).values()):
        raise LayoutError(
            f"train.csv and test.csv in {root / 'split'} list different classes, as in the "
            "meta-learning edition",
            "use the class-incremental edition, which splits each class",
        )
    if not (root / "images").is_dir():
        raise LayoutError(f"{root / 'images'} is missing")
    return [
        Sample(f"images/{file}", root / "images" / file, label, split)
        for split, rows in tables.items()
        for file, label in rows
    ]


MINI = Builtin(
    name="miniimagenet",
    classes=100,
    layout="images/*.jpg\nsplit/train.csv and split/test.csv",
    read=_read,
    matches=_matches,
    may_match=_has_tables,
    archive=Archive("miniimagenet.tar", "miniimagenet"),
    where="get miniimagenet.tar by the link at https://github.com/icoz69/CEC-CVPR2021",
)
