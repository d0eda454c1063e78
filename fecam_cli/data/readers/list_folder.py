"""A folder with a list for each split, as Kaggle, Roboflow and Hugging Face lay one out."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from fecam_cli.data.folders import (
    LayoutError,
    are_classes_confirmed,
    class_name,
    how_to_confirm_classes,
    listing,
    subfolders,
)
from fecam_cli.data.readers import lists
from fecam_cli.data.readers.columns import NoLabelsError
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import by_split, split_folders, split_named, words
from fecam_cli.data.text import read_lines
from fecam_cli.errors import counted, some
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

NAME = "image lists"
LAYOUT = """\
train.csv and test.csv, or labels.csv, with the images in or below their folder
or train/metadata.csv and test/metadata.csv, beside their images"""
TAKES = lists.TAKES
USUAL_WORDS = {"labels", "metadata", "annotations", "classes"}  # in the name of such a list


def _is_list(file: Path, at_top: bool) -> bool:
    """Return whether a file is named like a list of labels. `at_top` means in the root."""
    named = words(file.stem)
    usual = USUAL_WORDS.intersection(named) and file.suffix != ".txt"
    of_split = at_top and split_named(file.stem)
    return bool(usual or of_split) and "submission" not in named and lists.matches(file)


def _find_lists(root: Path) -> dict[str, list[Path]]:
    """Return the lists of each split. One whose name has no split stands in for training."""
    top = listing(root)
    inner = [f for each in top.folders if split_named(each.name) for f in listing(each).others]
    groups = by_split(root, (f for f in top.others + inner if _is_list(f, f.parent == root)))
    unnamed = {"train": groups[None]} if None in groups else {}
    return unnamed | {split: files for split, files in groups.items() if split}


def matches(path: Path) -> bool:
    return "train" in _find_lists(path)


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the listed samples, or none if the lists add nothing to the class folders."""
    splits = split_folders(path)
    folders = subfolders(splits.get("train", path))
    classes = [each for each in folders if not split_named(each.name) and listing(each).images]
    if len(classes) < 2 or settings.given(*TAKES):
        return _noting_unlisted(path, _read_lists(path, settings))
    if are_classes_confirmed(path):
        return []
    try:
        samples = _read_lists(path, settings)
    except LayoutError as error:
        if _may_differ_from_folders(path, classes, error):
            remedy = f"{error.remedy or 'mend it'}. {how_to_confirm_classes(path)}"
            raise type(error)(error.cause, remedy) from error
        log.info("taking the folders for the classes, and not a list: %s", error.cause)
        return []
    pairs = {(Path(str(each.image)).parent, each.label) for each in samples}
    are_mixed = len(pairs) > len({folder for folder, _ in pairs})  # a folder has several labels
    has_test = any(subfolders(splits[role]) for role in ("test", "val") if role in splits)
    brings_test = not has_test and any(each.split != "train" for each in samples)
    if are_mixed or brings_test:
        return _noting_unlisted(path, samples)
    if any(label != class_name(folder.name) for folder, label in pairs):
        log.info("taking the folders' names; for those in the list, name the list itself")
    return []


def _noting_unlisted(root: Path, samples: list[Sample]) -> list[Sample]:
    """Return the samples, with a note of the images beside them that no list has."""
    listed = {Path(str(each.image)) for each in samples}
    folders = {file.parent for file in listed}
    unlisted = sum(image not in listed for folder in folders for image in listing(folder).images)
    if unlisted:
        log.info("leaving out %s in %s that no list labels", counted(unlisted, "image"), root)
    return samples


def _may_differ_from_folders(path: Path, classes: list[Path], error: LayoutError) -> bool:
    """Return whether lists that cannot be read may give other labels or splits than the folders.

    They do not if they are about something else than the images. Nor does a single list in which
    only the column of the labels is in doubt, and the folders' names are among its cells.
    """
    files = [file for own in _find_lists(path).values() for file in own]
    lines = [line for file in files for line in read_lines(file)]
    rows = [{cell.strip() for cell in re.split(r"""[,;|\t"']""", line)} for line in lines]
    images = [image for folder in classes for image in listing(folder).images]
    names = {class_name(image.name) for image in images}
    stems = {class_name(image.stem) for image in images}
    if len(stems) == len(images):  # or they are no ids, and may be mistaken for class numbers
        names |= stems
    words = (re.split(r"[/\\\s]", cell) for row in rows for cell in row)
    cells = set().union(*rows)
    if names.isdisjoint(cells.union(*words)):
        return False
    has_folder_names = cells >= {class_name(folder.name) for folder in classes}
    return not (isinstance(error, NoLabelsError) and len(files) == 1 and has_folder_names)


def _under_another_heading(
    file: Path, settings: Settings, split: str, known: set[str]
) -> list[Sample]:
    """Return the samples of a list whose labels are `known`, but headed otherwise; else none."""
    try:
        listed, _ = lists.read_list(file, replace(settings, label_column=None), split)
    except NoLabelsError:
        return []
    labels = {each.label for each in listed}
    return listed if len(labels) > 1 and labels <= known else []


def _read_lists(path: Path, settings: Settings) -> list[Sample]:
    """Return the samples of each split's list. No image may be in two of them."""
    samples = dict[object, Sample]()
    splits = _find_lists(path)
    for split in sorted(splits, key=lambda split: split != "train"):
        file, *others = splits[split]
        if others:
            raise LayoutError(
                f"{path} has several {split} lists ({some(splits[split])})",
                "name the one to read, or move the others away",
            )
        try:
            listed, heading = lists.read_list(file, settings, split)
        except NoLabelsError:
            if split == "train":
                raise
            known = {each.label for each in samples.values()}
            listed = _under_another_heading(file, settings, split, known)
            if not listed:
                log.warning("%s has no labels, so it is no %s split", file, split)
        if split == "train":  # or another column of a list without labels could pass for them
            settings = replace(settings, label_column=heading)
        folder = "".join(f"{class_name(part)}/" for part in file.parent.relative_to(path).parts)
        for each in listed:
            if each.image in samples:
                raise LayoutError(
                    f"{file} has {each.id}, which is in another split too", "remove one"
                )
            role = each.split if split == "train" else split
            samples[each.image] = each._replace(id=folder + each.id, split=role)
    return list(samples.values())
