"""Telling the training, test and validation splits by the names of their folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fecam_cli.data.folders import listing, subfolders

SPLITS = ("train", "test", "val")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}
SPLIT_WORDS = SPLIT_NAMES | {"eval": "test", "evaluation": "test", "dev": "val"}
_ENDINGS = re.compile(r"(set|data|images?|imgs?|list|labels?|feats?|features?)$")


def words(name: str) -> list[str]:
    """Return the words of a name such as seg_train or TrainImages2, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    """Return the split that a name such as Final_Training speaks of, if it is just one."""
    found = {SPLIT_WORDS.get(_ENDINGS.sub("", word)) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def by_split(root: Path, paths: Iterable[Path]) -> dict[str | None, list[Path]]:
    """Group paths by the split that their names below `root` speak of. The innermost counts."""
    groups = defaultdict(list)
    for path in paths:
        named = map(split_named, reversed(path.relative_to(root).parts))
        groups[next(filter(None, named), None)].append(path)
    return dict(groups)


def _unwrapped(folder: Path) -> Path:
    """Return the folder with the classes, as in Final_Training/Images/ or train/train/."""
    inner = subfolders(folder)
    wraps = len(inner) == 1 and inner[0].name.lower() in ("images", folder.name.lower())
    return inner[0] if wraps and subfolders(inner[0]) else folder


def split_folders(root: Path) -> dict[str, Path]:
    """Return the "train", "test" and "val" folders of `root`; none if it is not split that way."""
    folders = subfolders(root)
    plainly_named = {}  # train/, as against seg_train/
    for folder in folders:
        if split := SPLIT_NAMES.get(folder.name.lower()):
            plainly_named[split] = folder
    groups = by_split(root, folders)
    splits = {split: paths[0] for split, paths in groups.items() if split and len(paths) == 1}
    splits |= plainly_named
    if "train" not in splits:
        return {}

    # Among other folders, "train" may well be a class, as it is in CIFAR-100. So may train_station.
    train = _unwrapped(splits["train"])
    classes = subfolders(train)
    signs = [len(plainly_named) == len(folders), len(plainly_named) > 1, bool(classes)]
    looks_split = "train" in plainly_named and sum(signs) >= 2
    holds_the_classes = len(classes) > max(1, len(folders) - len(splits))
    if looks_split or (holds_the_classes and not listing(train).images):
        return {split: _unwrapped(path) for split, path in splits.items()}
    return {}
