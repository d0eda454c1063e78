"""From a name or a path to samples: the one door to every reader and built-in data set."""

import difflib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from platformdirs import user_cache_dir

from fecam_cli.data.builtin import BUILTIN, builtin_name, locating
from fecam_cli.data.builtin.base import Builtin, squeeze_name
from fecam_cli.data.dataset import Dataset, assemble, split_samples
from fecam_cli.data.folders import class_name, expecting, images_below, subfolders
from fecam_cli.data.readers import find_reader, list_folder, read_samples
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import split_folders
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.settings import COLUMNS, Settings

log = logging.getLogger(__name__)


def open_dataset(settings: Settings, download: bool = True) -> Dataset:
    """List the samples of `--dataset`: a built-in name, a folder or a file. No image is read."""
    text = str(settings.dataset)
    name, path = builtin_name(text), Path(text)
    if name is None:
        return _open_path(path, settings)
    known = BUILTIN[name]
    # A folder such as imagenet-r, typed as a path, must not start a download.
    nearby = locating.find(known, path)
    if path.is_dir() and not nearby:
        log.info("using the data set %s; for the folder of that name, write ./%s", name, path)
    if known.layout and (settings.data_dir or not nearby):
        data_dir = settings.data_dir or os.environ.get("FECAM_DATA_DIR") or user_cache_dir("fecam")
        nearby = locating.obtain(known, Path(data_dir).expanduser(), download)
    return _open_builtin(known, nearby or path, settings)


def _open_builtin(known: Builtin, root: Path, settings: Settings) -> Dataset:
    """Read the known data set in `root`, and warn if it has another number of classes."""
    with expecting(known.layout):
        samples = known.read(root)
        order = partial(known.order, root)
        dataset = assemble(known.name, samples, settings.without(*COLUMNS), order)
    count = len(dataset.train.class_names)
    if count != known.classes:
        found = counted(count, "class")
        log.warning("%s has %s, but all of %s has %d", root, found, known.name, known.classes)
    return replace(dataset, builtin=True, reader="a known data set")


def _open_path(path: Path, settings: Settings) -> Dataset:
    """Read the data set at a path: as a known one if it has that layout, else by a reader."""
    if not path.exists():
        close = difflib.get_close_matches(squeeze_name(str(path)), BUILTIN, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"choose from {', '.join(BUILTIN)}"
        raise FecamError(f"'{path}' is not a folder, a file or a known data set", remedy)
    roots = list(locating.with_wrapped_folders(path))
    for root in roots:
        if known := locating.recognize(root):
            return _open_builtin(known, root, settings)
    name = class_name(path.stem if path.is_file() else path.resolve().name)
    if len(roots) > 1 and len(subfolders(path)) == 1 and not find_reader(path):
        inner = roots[1]  # may be the top folder that unpacking an archive leaves
        if class_name(inner.name) == name or split_folders(inner) or find_reader(inner):
            path = inner
    samples, reader = read_samples(path, settings)
    used = settings if hasattr(reader, "TAKES") else settings.without(*COLUMNS)
    return replace(assemble(name, samples, used), reader=reader.NAME)


def has_columns(path: Path) -> bool:
    """Return whether the path is read from tables, whose columns settings can name."""
    return hasattr(find_reader(path), "TAKES")


def labelled_images(path: Path, split: str, settings: Settings) -> list[Sample]:
    """Return the samples of a path's "train" or "test" split, or all if it has just one."""
    if not path.exists():
        raise FecamError(f"{path} does not exist", "check the path")
    if known := locating.recognize(path):
        with expecting(known.layout):
            samples = known.read(path)
    else:
        samples, _ = read_samples(path, settings.only(*COLUMNS))
    train, test, _ = split_samples(path, samples)
    if not (train or test):
        raise FecamError(f"no image in {path} has a label", "`fecam predict` takes such images")
    if not (train and test):
        return train or test
    log.info("%s has both training and test images: taking its %s images", path, split)
    return train if split == "train" else test


def find_images(paths: Sequence[Path], settings: Settings) -> list[Sample]:
    """Return the given images, those at any depth in the folders, and those that are listed.

    They have no label, and a file's id is its path.
    """
    found: list[Sample] = []
    for path in paths:
        if not os.path.lexists(path):
            raise FecamError(f"{path} does not exist", "check the path")
        if find_reader(path) not in (None, list_folder):  # its lists may lack images of the folder
            listed = read_samples(path, settings.only(*COLUMNS))[0]
            found += [Sample(str(sample.image), sample.image, "") for sample in listed]
        else:
            found += [Sample(str(file), file, "") for file in images_below(path)]
    if not found:
        raise FecamError(f"found no images in {some(paths)}", "name image files or their folders")
    return found
