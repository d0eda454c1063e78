"""From a name or a path to samples: the one door to every reader and built-in data set."""

import difflib
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_dir

from fecam_cli.data.builtin import BUILTIN, builtin_name, locating
from fecam_cli.data.builtin.base import Builtin, squeeze_name
from fecam_cli.data.dataset import Dataset, assemble, split_samples
from fecam_cli.data.folders import class_name, expecting, images_below, is_junk, subfolders
from fecam_cli.data.patterns import is_pattern
from fecam_cli.data.readers import find_reader, list_folder, meta_lists, read_samples
from fecam_cli.data.readers.lists import ARCHIVES
from fecam_cli.data.readers.table_labels import check_labels, without_placeholders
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
        if not is_source(path):
            close = difflib.get_close_matches(squeeze_name(text), BUILTIN, n=1)
            remedy = f"did you mean {close[0]}?" if close else f"choose from {', '.join(BUILTIN)}"
            raise FecamError(f"'{path}' is not a folder, a file or a known data set", remedy)
        return _as_dataset(open_source(path, settings), settings)
    known = BUILTIN[name]
    # A folder such as imagenet-r, typed as a path, must not start a download.
    nearby = locating.find(known, path)
    if path.is_dir() and not nearby:
        log.info("using the data set %s; for the folder of that name, write ./%s", name, path)
    if known.layout and (settings.data_dir or not nearby):
        data_dir = settings.data_dir or os.environ.get("FECAM_DATA_DIR") or user_cache_dir("fecam")
        nearby = locating.obtain(known, Path(data_dir).expanduser(), download)
    return _as_dataset(_builtin_source(known, nearby or path), settings)


def is_source(path: Path) -> bool:
    """Return whether a path exists, or is a pattern of shards or Parquet files that do."""
    return path.exists() or (is_pattern(path) and find_reader(path) is not None)


class Source(NamedTuple):
    """What lies at a path, as every command reads it."""

    name: str
    samples: list[Sample]
    reader: str  # completes "read as …"
    has_columns: bool = False
    known: tuple[Builtin, Path] | None = None  # the known data set that it is, and its root


def open_source(path: Path, settings: Settings) -> Source:
    """List the samples at a path: as a known data set if it has that layout, else by a reader."""
    roots = list(locating.with_wrapped_folders(path))
    for root in roots:
        if known := locating.recognize(root):
            return _builtin_source(known, root)
    name = class_name(path.stem if path.is_file() else path.resolve().name)
    if len(roots) > 1 and len(subfolders(path)) == 1 and not find_reader(path):
        inner = roots[1]  # may be the top folder that unpacking an archive leaves
        has_same_name = class_name(inner.name) == name and subfolders(inner)  # or it is a class
        if has_same_name or split_folders(inner) or find_reader(inner):
            path = inner
    samples, reader = read_samples(path, settings)
    is_table = hasattr(reader, "TAKES")
    if is_table:
        samples = without_placeholders(samples)
        check_labels(path, samples)
    return Source(name, samples, reader.NAME, is_table)


def _builtin_source(known: Builtin, root: Path) -> Source:
    with expecting(known.layout):
        return Source(known.name, known.read(root), "a known data set", known=(known, root))


def _as_dataset(source: Source, settings: Settings) -> Dataset:
    """Split and number a source. It warns if a known data set has another number of classes."""
    used = settings if source.has_columns else settings.without(*COLUMNS)
    if source.known is None:
        return replace(assemble(source.name, source.samples, used), reader=source.reader)
    known, root = source.known
    with expecting(known.layout):
        dataset = assemble(source.name, source.samples, used, partial(known.order, root))
    count = len(dataset.train.class_names)
    if count != known.classes:
        found = counted(count, "class")
        log.warning("%s has %s, but all of %s has %d", root, found, known.name, known.classes)
    return replace(dataset, builtin=True, reader=source.reader)


def has_columns(path: Path) -> bool:
    """Return whether the path is read from tables, whose columns settings can name."""
    return hasattr(find_reader(path), "TAKES")


def labelled_images(path: Path, split: str, settings: Settings) -> list[Sample]:
    """Return the samples of a path's "train" or "test" split, or all if it has just one."""
    if not is_source(path):
        raise FecamError(f"{path} does not exist", "check the path")
    samples = open_source(path, settings.only(*COLUMNS)).samples
    train, test, _ = split_samples(path, samples)
    if not (train or test):
        raise FecamError(f"no image in {path} has a label", "`fecam predict` takes such images")
    if not (train and test):
        return train or test
    log.info("%s has both training and test images: taking its %s images", path, split)
    return train if split == "train" else test


def refuse_archive(path: Path) -> None:
    """Refuse an archive that no reader takes."""
    if path.is_file() and path.suffix.lower() in ARCHIVES and not find_reader(path):
        raise FecamError(f"{path} is an archive", "unpack it and name its folder")


def find_images(paths: Sequence[Path], settings: Settings) -> list[Sample]:
    """Return the given images, those at any depth in the folders, and those that are listed.

    They have no label, and a file's id is its path.
    """
    found: list[Sample] = []
    for path in paths:
        if not (os.path.lexists(path) or is_source(path)):
            raise FecamError(f"{path} does not exist", "check the path")
        if is_junk(path.name):  # as a shell's * brings in
            continue
        refuse_archive(path)
        if find_reader(path) not in (None, list_folder, meta_lists):  # lists may lack some images
            listed = read_samples(path, settings.only(*COLUMNS))[0]
            found += [Sample(str(sample.image), sample.image, "") for sample in listed]
        else:
            found += [Sample(str(file), file, "") for file in images_below(path)]
    if not found:
        raise FecamError(f"found no images in {some(paths)}", "name image files or their folders")
    return found
