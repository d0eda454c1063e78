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
    """The words of a name such as seg_train or TrainImages2, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    """The one split that a name such as Final_Training or data/test-0001.tar speaks of."""
    found = {SPLIT_WORDS.get(_ENDINGS.sub("", word)) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def by_split(root: Path, paths: Iterable[Path]) -> dict[str | None, list[Path]]:
    """The paths, by the split that their names below `root` speak of. The innermost name counts."""
    groups = defaultdict(list)
    for path in paths:
        named = map(split_named, reversed(path.relative_to(root).parts))
        groups[next(filter(None, named), None)].append(path)
    return dict(groups)


def _unwrapped(folder: Path) -> Path:
    """The folder that holds the classes, in Final_Training/Images/ or seg_train/seg_train/."""
    inner = subfolders(folder)
    wraps = len(inner) == 1 and inner[0].name.lower() in ("images", folder.name.lower())
    return inner[0] if wraps and subfolders(inner[0]) else folder


def split_folders(root: Path) -> dict[str, Path]:
    """The "train", "test" and "val" folders of `root`; none if it is not laid out that way."""
    folders = subfolders(root)
    plain = {role: path for path in folders if (role := SPLIT_NAMES.get(path.name.lower()))}
    named = {r: paths[0] for r, paths in by_split(root, folders).items() if r and len(paths) == 1}
    if "train" not in (splits := named | plain):
        return {}
    classes = subfolders(train := _unwrapped(splits["train"]))
    # Among other folders, "train" may well be a class, as it is in CIFAR-100. So may train_station.
    signs = [len(plain) == len(folders), len(plain) > 1, bool(classes)]
    holds_the_classes = len(classes) > max(1, len(folders) - len(splits))
    if ("train" in plain and sum(signs) >= 2) or (holds_the_classes and not listing(train).images):
        return {role: _unwrapped(path) for role, path in splits.items()}
    return {}
