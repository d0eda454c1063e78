"""ImageNet and the data sets made from it, whose classes are WordNet ids such as n01443537."""

import csv
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from fecam_cli.data.builtin.base import Archive, Builtin
from fecam_cli.data.folders import LayoutError, listing, subfolders
from fecam_cli.data.readers import class_folders
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import split_folders
from fecam_cli.data.text import read_lines
from fecam_cli.errors import counted
from fecam_cli.records import digest
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

WNID = re.compile(r"n\d{8}")
RENDITION = re.compile(  # ImageNet-R names its files by their style
    r"(art|cartoon|deviantart|embroidery|graffiti|graphic|misc|origami|painting|sculpture"
    r"|sketch|sticker|tattoo|toy|videogame)_\d+"
)
SUBSET_SEED = 1993  # part of the benchmark's definition, whatever --seed is
SUBSET_DIGEST = "b318d52ba147c78c"  # of the 100 sorted wnids that this seed draws


def draw_subset(wnids: Iterable[str]) -> list[str]:
    """Return ImageNet-Subset's 100 classes, as LUCIR and PyCIL draw them from the 1,000."""
    ordered = sorted(wnids)
    chosen = np.random.RandomState(SUBSET_SEED).permutation(len(ordered))[:100]
    return sorted(ordered[position] for position in chosen)


def has_wnids(root: Path) -> bool:
    """Return whether any training folder is named by a WordNet id."""
    return bool(_training_folders(root))


def is_imagenet1k(root: Path) -> bool:
    return len(_training_folders(root)) == 1000 and bool(split_folders(root))


def is_subset(root: Path) -> bool:
    """Return whether the folder is split, and has exactly ImageNet-Subset's classes."""
    return digest(list(_training_folders(root))) == SUBSET_DIGEST and bool(split_folders(root))


def is_tiny(root: Path) -> bool:
    """Return whether the folder is split, with images/ inside a class, as TinyImageNet is."""
    return bool(split_folders(root)) and any(
        (f / "images").is_dir() for f in _first_class_folder(root)
    )


def is_renditions(root: Path) -> bool:
    """Return whether the first class's files are named by style, as ImageNet-R's are."""
    images = [image for folder in _first_class_folder(root) for image in listing(folder).images]
    return bool(images) and all(RENDITION.fullmatch(image.stem) for image in images)


def read_all(root: Path) -> list[Sample]:
    """Return the samples of every class in the folder."""
    return _read(root, list(_training_folders(root)))


def read_subset(root: Path) -> list[Sample]:
    """Return ImageNet-Subset's samples, from a copy of it or from all of ImageNet-1k."""
    wnids = list(_training_folders(root))
    if len(wnids) == 1000:
        wnids = draw_subset(wnids)
    elif len(wnids) > 100:
        raise LayoutError(f"{root} has {len(wnids)} classes", "neither the 100, nor all 1,000")
    if len(wnids) == 100 and digest(wnids) != SUBSET_DIGEST:
        log.warning("%s has other classes than the paper's subset: results will differ", root)
    return _read(root, wnids)


def _training_folders(root: Path) -> dict[str, Path]:
    """Return the class folders in train/, or else in `root`, by their WordNet id."""
    train = split_folders(root).get("train", root)
    return {child.name: child for child in subfolders(train) if WNID.fullmatch(child.name)}


def _first_class_folder(root: Path) -> list[Path]:
    """Return a list of the first training class's folder, or an empty one."""
    return list(_training_folders(root).values())[:1]


def _images(folder: Path) -> list[Path]:
    """Return a folder's images, which TinyImageNet keeps one level further down."""
    return listing(folder).images + listing(folder / "images").images


def _read(root: Path, wnids: list[str]) -> list[Sample]:
    """Return the training and test samples of these classes. val/ is the test split."""
    splits = split_folders(root)
    if len(splits) < 2:
        raise LayoutError(f"{root} does not have both train/ and val/")
    train = _samples_in_class_folders(splits["train"], root, wnids, "train")
    # The official test/ has no labels, but some copies give that name to val/.
    for folder in (splits[role] for role in ("val", "test") if role in splits):
        test = _samples_in_class_folders(folder, root, wnids, "test")
        test += _annotated_samples(folder, root, wnids)
        if test:
            # A copy that was sorted by copying has each image twice.
            unique = {(s.label, s.id.rpartition("/")[2]): s for s in reversed(test)}
            return train + list(reversed(unique.values()))
    raise LayoutError(f"the validation images in {root} have neither class folders nor labels")


def _samples_in_class_folders(
    folder: Path, root: Path, wnids: list[str], split: str
) -> list[Sample]:
    """Return the images in these classes' folders, and warn if only some have any."""
    images = {wnid: _images(folder / wnid) for wnid in wnids}
    empty = [wnid for wnid, files in images.items() if not files]
    if 0 < len(empty) < len(wnids):
        log.warning("%s has no images of %s", folder, counted(len(empty), "class"))
    return [s for wnid in wnids for s in class_folders.samples_of(wnid, images[wnid], root, split)]


def _annotated_samples(folder: Path, root: Path, wnids: list[str]) -> list[Sample]:
    """Return the images that are not in class folders, where a file gives their labels."""
    labels, wanted = _annotations(folder, root), set(wnids)
    return [
        sample
        for image in _images(folder)
        if labels.get(image.stem) in wanted
        for sample in class_folders.samples_of(labels[image.stem], [image], root, "test")
    ]


def _annotations(folder: Path, root: Path) -> Mapping[str, str]:
    """Return the WordNet id of each file's stem, from TinyImageNet's table or Kaggle's."""
    above = root.resolve().parents[:3]  # Kaggle's lies beside ILSVRC/Data/CLS-LOC
    tables = [(folder / "val_annotations.txt", "\t")]
    tables += [(place / "LOC_val_solution.csv", ",") for place in (root, *above)]
    for table, separator in tables:
        if table.is_file():
            rows = csv.reader(read_lines(table), delimiter=separator)
            return {Path(row[0]).stem: row[1].partition(" ")[0] for row in rows if len(row) > 1}
    return {}


LAYOUT = """\
train/<wnid>/*.JPEG
val/<wnid>/*.JPEG, or val/*.JPEG with Kaggle's LOC_val_solution.csv"""

TINY = Builtin(
    name="tinyimagenet",
    classes=200,
    aliases=("tiny-imagenet-200",),
    layout="train/<wnid>/images/*.JPEG\n"
    "val/images/*.JPEG with val/val_annotations.txt, or val/<wnid>/*.JPEG",
    read=read_all,
    matches=is_tiny,
    may_match=has_wnids,
    archive=Archive(
        "tiny-imagenet-200.zip",
        "tiny-imagenet-200",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    ),
)
SUBSET = Builtin(
    name="imagenet-subset",
    classes=100,
    aliases=("imagenet100", "seed_1993_subset_100_imagenet"),
    layout=LAYOUT,
    read=read_subset,
    matches=is_subset,
    may_match=has_wnids,
    drawn_from="imagenet1k",
    where="get ImageNet-1k, from which it is drawn, at https://image-net.org",
)
IMAGENET1K = Builtin(
    name="imagenet1k",
    classes=1000,
    aliases=("imagenet", "imagenet1000", "ilsvrc", "ilsvrc2012"),
    layout=LAYOUT,
    read=read_all,
    matches=is_imagenet1k,
    may_match=has_wnids,
    where="register at https://image-net.org, download ILSVRC2012 and unpack it",
)
RENDITIONS = Builtin(
    name="imagenet-r",
    classes=200,
    layout="<wnid>/*.jpg\nor train/<wnid>/*.jpg with test/<wnid>/*.jpg",
    read=lambda root: class_folders.read(root, Settings()),
    matches=is_renditions,
    may_match=has_wnids,
    archive=Archive(
        "imagenet-r.tar",
        "imagenet-r",
        "a61312130a589d0ca1a8fca1f2bd3337",
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
    ),
)
