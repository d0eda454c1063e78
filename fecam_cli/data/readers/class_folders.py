"""Data sets that are trees of folders: classes, perhaps inside domains, perhaps inside splits."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fecam_cli.data.folders import (
    NO_LABEL,
    PLACEHOLDER_LABELS,
    LayoutError,
    are_classes_confirmed,
    check_no_loose_images,
    class_folders,
    class_name,
    how_to_confirm_classes,
    listing,
    subfolders,
)
from fecam_cli.data.samples import Sample
from fecam_cli.data.sorted_folders import awaits_a_name, class_of_folder, was_written_by_sort
from fecam_cli.data.spellings import spelt_alike
from fecam_cli.data.splits import SPLIT_WORDS, split_folders, split_named, words
from fecam_cli.errors import FecamError, some
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

NAME = "class folders"
LAYOUT = """\
<class>/<image>, such as cats/001.jpg
or train/<class>/<image>, with test/<class>/<image> or val/<class>/<image>"""
IMAGE_FOLDERS = {"images", "imgs", "img", "jpegimages"}
# Inside a class's folder, these may hold more of its images, or the same ones in another form.
PARTS = IMAGE_FOLDERS | {"photos", "pictures", "thumbnails", "thumbs", "previews", "originals"}
PARTS |= {"edited", "resized", "cropped", "augmented", "backup", "jpg", "jpeg", "png"}
MARKINGS = {"labels", "annotations", "masks", "labeltxt", "ann", "segmentationclass"}
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xls", ".ods")
LIST_WORDS = {"label", "labels", "list", "annotations", "data"}  # in the name of a .txt of labels


def matches(path: Path) -> bool:
    return path.is_dir()


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the samples in a folder's class folders, split by any train/, test/ and val/."""
    is_sorted = was_written_by_sort(path)  # so even a folder called train is a class
    splits = {} if is_sorted else split_folders(path)
    folder = splits.get("train", path)
    train = samples_below(folder, path, "train")
    check_no_loose_images(folder)
    if not train:
        raise LayoutError(f"found no images in {folder}", "check the path")
    is_confirmed = are_classes_confirmed(path)
    is_settled = is_sorted or is_confirmed
    if not is_settled:
        _refuse_other_tasks(folder, {sample.label for sample in train})
        _refuse_labels_elsewhere(path, {sample.label for sample in train})
    if not (splits or is_settled) and _has_splits_within_classes(train):
        return [_in_its_own_split(sample) for sample in train]
    if not splits and (is_sorted or not is_confirmed):
        train = _without_unnamed(path, train)
    if is_sorted:
        log.info("fecam has sorted %s itself, so an accuracy on those photos flatters it", path)
        train = [sample._replace(label=class_of_folder(sample.label)) for sample in train]
    if settings.scenario == "domain":
        train = with_domains(train)
    elif not is_settled:
        _refuse_hidden_splits(path, folder, {sample.label for sample in train})
        _refuse_parts_of_a_class(path, folder, {sample.label for sample in train})
    used = {each.relative_to(path).parts[0] for each in splits.values()}
    others = [each.name for each in subfolders(path) if each.name not in used]
    if splits and others:
        log.info("reading %s in %s, and leaving out %s", some(sorted(used)), path, some(others))
    candidates = [splits[role] for role in ("test", "val") if role in splits]
    samples = train + _test_samples(candidates, path, train)
    if not is_settled:
        _refuse_two_spellings(path, samples)
    return samples


def _refuse_two_spellings(root: Path, samples: list[Sample]) -> None:
    """Refuse folders such as train/hat and test/Hat, which may be one class or two."""
    if pair := spelt_alike(dict.fromkeys(sample.label for sample in samples)):
        raise FecamError(
            f"{root} has folders called both '{pair[0]}' and '{pair[1]}'",
            f"if they are one class, spell them alike. {how_to_confirm_classes(root)}",
        )


def _refuse_other_tasks(folder: Path, labels: set[str]) -> None:
    """Refuse a data set for detection or segmentation, whose folder of images is no class."""
    for label in sorted(labels):
        parts = label.split("/")
        if len(parts) > 1 and split_named(parts[-1]):  # as in images/train
            parts.pop()
        images = folder.joinpath(*parts)
        if images.name.lower() not in IMAGE_FOLDERS:
            continue
        if beside := [each for each in subfolders(images.parent) if each.name.lower() in MARKINGS]:
            raise LayoutError(
                f"{images} lies beside {beside[0]}, as in a data set for detection or segmentation",
                "fecam gives a whole image one class, so put the images or their crops into a "
                "folder for each class",
            )


def _refuse_labels_elsewhere(root: Path, labels: set[str]) -> None:
    """Refuse a single folder of images beside a table, which is likely to have their labels."""
    if len(labels) > 1:
        return
    for file in listing(root).others:
        suffix = file.suffix.lower()
        if suffix in TABLES or (suffix == ".txt" and LIST_WORDS.intersection(words(file.stem))):
            raise FecamError(
                f"all images of {root} lie in {some(labels)}, and {file} may have their labels",
                f"if so, name that file in place of the folder. {how_to_confirm_classes(root)}",
            )


def _has_splits_within_classes(samples: list[Sample]) -> bool:
    """Return whether all images lie in folders such as hat/train and hat/test."""
    labels = {sample.label.rpartition("/")[::2] for sample in samples}
    splits = {SPLIT_WORDS.get(last.lower()) if name else None for name, last in labels}
    return "train" in splits and None not in splits and len(splits) > 1


def _in_its_own_split(sample: Sample) -> Sample:
    name, _, split = sample.label.rpartition("/")
    return sample._replace(label=name, split=SPLIT_WORDS[split.lower()])


def _without_unnamed(root: Path, samples: list[Sample]) -> list[Sample]:
    """Return the samples, less those in the folders to which `sort` could give no class."""
    unnamed = dict.fromkeys(each.label for each in samples if awaits_a_name(each.label))
    named = [each for each in samples if each.label not in unnamed]
    if not named:
        raise FecamError(
            f"no folder in {root} has the name of a class yet ({some(unnamed)})",
            "rename each new-N folder after what it shows",
        )
    if unnamed:
        level = logging.INFO if was_written_by_sort(root) else logging.WARNING
        log.log(level, "leaving out %s in %s: rename any that is a class", some(unnamed), root)
    return named


def samples_below(folder: Path, root: Path, split: str) -> list[Sample]:
    """Return the images in the class folders of `folder`, with ids that start at `root`."""
    classes = class_folders(folder)
    if unlabelled := [label for label in classes if label.lower() in NO_LABEL]:
        log.warning("leaving out %s in %s, whose images have no label", some(unlabelled), folder)
    return [
        sample
        for label, images in classes.items()
        if label not in unlabelled
        for sample in samples_of(label, images, root, split)
    ]


def samples_of(label: str, images: Iterable[Path], root: Path, split: str) -> list[Sample]:
    """Return one class's images as samples, with ids that start at `root`."""
    depth = len(root.parts)  # `relative_to` would take most of the time on ImageNet
    return [Sample(class_name("/".join(path.parts[depth:])), path, label, split) for path in images]


def with_domains(samples: Iterable[Sample]) -> list[Sample]:
    """Return the samples with the first folder of each label taken as their domain."""
    parted = []
    for sample in samples:
        domain, _, label = sample.label.partition("/")
        if not label:
            raise LayoutError(
                f"{sample.image} does not lie in both a domain and a class folder",
                "with --scenario domain, put <domain>/<class> in the place of <class>",
            )
        parted.append(sample._replace(label=label, domain=domain))
    return parted


def _refuse_hidden_splits(root: Path, folder: Path, labels: set[str]) -> None:
    """Refuse top folders that look like splits, domains or metadata, and not like classes."""
    nested = [label for label in labels if "/" in label]
    classes_under = Counter(label.partition("/")[0] for label in labels)  # by top folder
    tops = sorted(classes_under)
    if not nested and len(tops) > 1 and all(map(split_named, tops)):
        raise FecamError(
            f"the folders in {folder} ({some(tops)}) may be splits or classes",
            "if they hold training and test images, sort each into class folders, or name a list "
            f"of their labels. {how_to_confirm_classes(root)}",
        )
    inner = Counter(label.partition("/")[2] for label in nested)
    recurring = sum(count > 1 for count in inner.values())  # under several top folders
    names_recur = recurring > 1 and len(nested) - len(inner) >= len(nested) / 3
    one_top_dominates = len(tops) > 1 and max(classes_under.values()) >= 2 * len(tops)
    if names_recur or (one_top_dominates and len(nested) < len(labels)):
        example = min(nested, key=lambda label: label.partition("/"))
        raise FecamError(
            f"the top folders of {folder} ({some(tops, 8)}) may or may not be part of the classes' "
            f"names, which would make {len(labels)} classes such as '{example}'",
            "if they are the classes, teach each with `fecam add --label NAME FOLDER`. If one of "
            "them holds the classes, name that one. If they hold training and test "
            "images, call them train and test. If they hold the same classes from different places "
            "or days, add them one after the other, or benchmark them with "
            f"`fecam run --scenario domain`. {how_to_confirm_classes(root)}",
        )


def _refuse_parts_of_a_class(root: Path, folder: Path, labels: set[str]) -> None:
    """Refuse a folder such as hat/thumbnails or hat/hat, which would compete with hat itself."""
    for label in sorted(labels):
        parent, _, last = label.rpartition("/")
        if parent in labels and last.lower() in {*PARTS, parent.rpartition("/")[2].lower()}:
            raise FecamError(
                f"{folder / label} may be a part of the class '{parent}', or a class of its own",
                f"move it away, or move its images up into {folder / parent}. "
                f"{how_to_confirm_classes(root)}",
            )


def _test_samples(candidates: list[Path], root: Path, train: list[Sample]) -> list[Sample]:
    """Return the test and validation samples in the `candidates`, which are test/ and val/.

    The first that has training classes is the test split, as test/ often comes without labels.
    """
    classes = {sample.label for sample in train}
    found: list[Sample] = []
    unknown: set[str] = set()
    for folder in candidates:
        samples = samples_below(folder, root, "val" if found else "test")
        labels = {sample.label for sample in samples}
        inner = {label.partition("/")[2] for label in labels}
        if train[0].domain and len(inner & classes) > len(labels & classes):
            if found:  # a validation image outside any domain is left out, and is no error
                samples = [sample for sample in samples if "/" in sample.label]
            samples, labels = with_domains(samples), inner
        if labels.isdisjoint(classes):
            unknown |= labels - PLACEHOLDER_LABELS
            continue
        if not found:
            check_no_loose_images(folder)
            if folder != candidates[0]:
                log.info("testing on %s, as %s has none of the classes", folder, candidates[0])
        found += samples
    if unknown and not found:
        raise LayoutError(
            f"the test classes in {root} ({some(sorted(unknown))}) are not among the training "
            f"classes ({some(sorted(classes))})",
            "give a class the same folder name in both",
        )
    if candidates and not found:
        log.warning("%s has no class folders, so it is no test split", candidates[0])
    return found
