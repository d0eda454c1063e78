"""CORe50, CUB-200-2011 and miniImageNet, each in the layout that it is published in."""

import re
from pathlib import Path

from fecam_cli.data.dataset import Dataset
from fecam_cli.data.folders import LayoutError, listing
from fecam_cli.data.holdout import Holdout
from fecam_cli.data.samples import Sample, assemble, natural_order
from fecam_cli.data.trees import samples_below
from fecam_cli.errors import some

CORE50_SESSIONS = [f"s{number}" for number in range(1, 12)]
CORE50_TEST_SESSIONS = ("s3", "s7", "s10")


def is_core50(root: Path) -> bool:
    objects = [each for session in CORE50_SESSIONS for each in listing(root / session).folders]
    return bool(objects) and all(re.fullmatch(r"o\d+", each.name) for each in objects)


def read_core50(root: Path, _: Holdout) -> Dataset:
    samples = []
    for session in CORE50_SESSIONS:
        samples += [s._replace(domain=session) for s in samples_below(root / session, root)]
    present = {sample.domain for sample in samples}
    if missing := [session for session in CORE50_SESSIONS if session not in present]:
        raise LayoutError(f"{root} has no images in {some(missing)}: unpack it again")
    train = [sample for sample in samples if sample.domain not in CORE50_TEST_SESSIONS]
    test = [sample for sample in samples if sample.domain in CORE50_TEST_SESSIONS]
    return assemble("core50", train, test, natural_order)


def is_cub(root: Path) -> bool:
    tables = ("images.txt", "image_class_labels.txt", "train_test_split.txt")
    return sum((root / table).is_file() for table in tables) >= 2


def read_cub(root: Path, _: Holdout) -> Dataset:
    files, flags = (dict(_pairs(root / f, " ")) for f in ("images.txt", "train_test_split.txt"))
    splits: dict[str, list[Sample]] = {"1": [], "0": []}
    for number, file in files.items():
        if flags.get(number) not in splits:
            raise LayoutError(f"{root / 'train_test_split.txt'} gives no split for image {number}")
        # The folders' names start with their class numbers, so text order is the label order.
        splits[flags[number]].append(_in_images(root, file, file.partition("/")[0]))
    _check_images(root)
    return assemble("cub200", splits["1"], splits["0"])


def has_split_tables(root: Path) -> bool:
    return (root / "split" / "train.csv").is_file()


def is_mini(root: Path) -> bool:
    rows = _pairs(root / "split" / "train.csv", ",") if has_split_tables(root) else []
    return bool(rows) and re.fullmatch(r"n\d{16}\.jpg", rows[-1][0]) is not None


def read_mini(root: Path, _: Holdout) -> Dataset:
    train, test = (
        [_in_images(root, *row) for row in _pairs(root / "split" / table, ",")[1:]]
        for table in ("train.csv", "test.csv")
    )
    if {sample.label for sample in train} != {sample.label for sample in test}:
        raise LayoutError(
            f"train.csv and test.csv in {root / 'split'} list different classes, as in the "
            "meta-learning edition: use the class-incremental edition, which splits each class"
        )
    _check_images(root)
    return assemble("miniimagenet", train, test)


def _in_images(root: Path, file: str, label: str) -> Sample:
    return Sample(f"images/{file}", root / "images" / file, label)


def _check_images(root: Path) -> None:
    if not (root / "images").is_dir():
        raise LayoutError(f"{root / 'images'} is missing")


def _pairs(table: Path, separator: str) -> list[tuple[str, str]]:
    """The rows of a table of two columns."""
    if not table.is_file():
        raise LayoutError(f"{table} is missing")
    lines = table.read_text("utf-8-sig", "replace").splitlines()
    parted = (line.strip().partition(separator) for line in lines if line.strip())
    return [(first, second) for first, _, second in parted]
