"""A folder with a list for each split, as Kaggle, Roboflow and Hugging Face lay one out."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fecam_cli.data.folders import LayoutError, class_name, listing
from fecam_cli.data.readers import lists
from fecam_cli.data.readers.columns import NoLabelsError
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import by_split, split_folders, split_named, words
from fecam_cli.errors import some
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

NAME = "image lists"
LAYOUT = """\
train.csv and test.csv, or labels.csv, with the images in or below their folder
or train/metadata.csv and test/metadata.csv, beside their images"""
TAKES = lists.TAKES
USUAL_NAMES = (["labels"], ["metadata"], ["annotations"], ["classes"])


def _lists(root: Path) -> dict[str, list[Path]]:
    """The lists of each split."""
    top, files = listing(root), list[Path]()
    for folder in (root, *(folder for folder in top.folders if split_named(folder.name))):
        for file in top.others if folder == root else listing(folder).others:
            usual = words(file.stem) in USUAL_NAMES and file.suffix != ".txt"
            named = (
                folder == root and split_named(file.stem) and "submission" not in words(file.stem)
            )
            files += [file] * bool((usual or named) and lists.matches(file))
    groups = by_split(root, files)
    unnamed = {"train": groups[None]} if None in groups else {}
    return unnamed | {split: own for split, own in groups.items() if split}


def matches(path: Path) -> bool:
    """Whether there are lists, and they tell more than the folders do."""
    if "train" not in (found := _lists(path)):
        return False
    splits = split_folders(path)
    classes = listing(splits.get("train", path)).folders
    if sum(bool(listing(folder).images) and not split_named(folder.name) for folder in classes) < 2:
        return True
    if any(listing(splits[role]).folders for role in ("test", "val") if role in splits):
        return False
    with suppress(LayoutError):  # the folders have classes, so only a test split would be news
        return len(found) > 1 and any(each.split != "train" for each in read(path, Settings()))
    return False


def read(path: Path, settings: Settings) -> list[Sample]:
    samples, splits = dict[object, Sample](), _lists(path)
    for split in sorted(splits, key=lambda split: split != "train"):
        file, *others = splits[split]
        if others:
            raise LayoutError(
                f"{path} has several {split} lists ({some(splits[split])}): "
                "name the one to read, or move the others away"
            )
        try:
            listed, heading = lists.read_list(file, settings, split)
        except NoLabelsError:
            if split == "train":
                raise
            log.warning("%s has no labels, so it is no %s split", file, split)
            continue
        if split == "train":  # or another column of a list without labels could pass for them
            settings = replace(settings, label_column=heading)
        folder = "".join(f"{class_name(part)}/" for part in file.parent.relative_to(path).parts)
        for each in listed:
            if each.image in samples:
                raise LayoutError(
                    f"{file} has {each.id}, which is in another split too: remove one"
                )
            role = each.split if split == "train" else split
            samples[each.image] = each._replace(id=folder + each.id, split=role)
    return list(samples.values())
