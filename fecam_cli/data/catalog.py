"""From a name or a path to a data set."""

import difflib
import logging
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fecam_cli.data import lists, trees
from fecam_cli.data.archives import install
from fecam_cli.data.dataset import Dataset
from fecam_cli.data.digits import read_digits
from fecam_cli.data.folders import LayoutError, class_name, listing, split_folders
from fecam_cli.data.holdout import Holdout
from fecam_cli.data.known import ON_DISK, OnDisk, squeezed
from fecam_cli.errors import FecamError, counted
from fecam_cli.settings import DEFAULT_SEED

log = logging.getLogger(__name__)

KNOWN = {"digits": 10} | {name: known.classes for name, known in ON_DISK.items()}  # class counts
KAGGLE_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")


def known_name(text: str) -> str | None:
    """The known data set that `text` names, in whatever spelling."""
    if squeezed(text) == "digits":
        return "digits"
    return next((name for name, known in ON_DISK.items() if known.is_called(text)), None)


def default_data_dir() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("FECAM_DATA_DIR") or Path(cache, "fecam")).expanduser()


def open_dataset(
    name_or_path: str,
    *,
    data_dir: Path | None = None,
    test_fraction: float = 0.2,
    split_seed: int = DEFAULT_SEED,
    by_domain: bool = False,
    download: bool = True,
) -> Dataset:
    """List the samples of a known data set, a folder or an image list. No image file is read."""
    holdout = Holdout(test_fraction, split_seed)
    name, path = known_name(name_or_path), Path(name_or_path).expanduser()
    data_dir = data_dir and data_dir.expanduser()
    if name is None:
        return _open_path(path, data_dir, holdout, by_domain)
    known = ON_DISK.get(name)
    # A folder such as imagenet-r, typed as a path, must not start a download.
    nearby = _find(known, path) if known else None
    if path.is_dir() and not nearby:
        log.info("using the data set %s; for the folder of that name, write ./%s", name, path)
    if known is None:
        return read_digits(holdout)
    root = None if data_dir else nearby
    return _read(known, root or _obtain(known, data_dir or default_data_dir(), download), holdout)


def _open_path(path: Path, data_dir: Path | None, holdout: Holdout, by_domain: bool) -> Dataset:
    if path.is_file():
        with _expecting(lists.LAYOUT):
            return lists.read_list(path, data_dir, holdout)
    if not path.is_dir():
        close = difflib.get_close_matches(squeezed(str(path)), KNOWN, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"choose from {', '.join(KNOWN)}"
        raise FecamError(f"'{path}' is not a folder, a file or a known data set: {remedy}")
    roots = list(_inward(path))
    for root in roots:
        if known := _recognize(root):
            return _read(known, root, holdout)
    name = class_name(path.resolve().name)
    if len(roots) > 1 and len(listing(path).folders) == 1:
        is_top_folder = class_name(roots[1].name) == name or split_folders(roots[1])
        path = roots[1] if is_top_folder else path  # as unpacking an archive leaves it
    with _expecting(trees.BY_DOMAIN if by_domain else trees.BY_CLASS):
        return trees.read_tree(name, path, holdout, by_domain)


def _read(known: OnDisk, root: Path, holdout: Holdout) -> Dataset:
    with _expecting(known.layout):
        dataset = known.read(root, holdout)
    if len(dataset.class_names) != known.classes:
        found = counted(len(dataset.class_names), "class")
        log.warning("%s has %s, but all of %s has %d", root, found, known.name, known.classes)
    return dataset


@contextmanager
def _expecting(layout: str) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        shown = textwrap.indent(layout, "  ")
        raise FecamError(f"{error}\nExpected layout:\n{shown}") from error


def _inward(folder: Path, depth: int = 3) -> Iterator[Path]:
    """The folder, then the folders that it merely wraps."""
    yield folder
    children, name = listing(folder).folders, folder.resolve().name
    wrapped = [child for child in children if len(children) == 1 or child.name == name]
    if depth and wrapped and not split_folders(folder):
        yield from _inward(wrapped[0], depth - 1)
    yield from (folder / inner for inner in KAGGLE_FOLDERS if (folder / inner).is_dir())


def _recognize(root: Path) -> OnDisk | None:
    """The known data set in `root`, by its layout or else by a fitting layout and its name."""
    name = root.resolve().name
    by_layout = (known for known in ON_DISK.values() if known.matches(root))
    by_name = (known for known in ON_DISK.values() if known.is_called(name) and known.fits(root))
    return next(by_layout, None) or next(by_name, None)


def _folders_called(known: OnDisk, parent: Path) -> list[Path]:
    return [folder for folder in listing(parent).folders if known.is_called(folder.name)]


def _find(known: OnDisk, parent: Path) -> Path | None:
    """The data set's folder, which is `parent` or lies in it."""
    tops = _folders_called(known, parent)
    tops += [inner for top in tops for inner in _folders_called(known, top)]
    if known.drawn_from:
        tops += _folders_called(ON_DISK[known.drawn_from], parent)
    for root in (root for top in (*tops, parent) for root in _inward(top)):
        if known.fits(root) and (_recognize(root) or known).name in (known.name, known.drawn_from):
            return root
    return None


def _obtain(known: OnDisk, data_dir: Path, download: bool) -> Path:
    """Find the data set's folder, or make it from an archive or a download."""
    # Listed before the search: a folder that another job finishes meanwhile is no wrong layout.
    taken = [folder for folder in _folders_called(known, data_dir) if any(listing(folder))]
    if root := _find(known, data_dir):
        return root
    archive = known.archive
    with _expecting(known.layout):
        if archive:
            copies = (folder / archive.file for folder in (data_dir, *taken))
            local = next((copy for copy in copies if copy.is_file()), None)
            if local or (archive.url and download and not taken):
                taken = [install(archive, local.parent if local else data_dir, local)]
                if root := _find(known, taken[0]):
                    return root
        if taken:
            raise LayoutError(
                f"{taken[0]} does not hold {known.name}: rearrange or remove it, "
                "or pass its path as --dataset to read it as plain image folders"
            )
        source = f"download {archive.url} to there" if archive and archive.url else known.where
        raise LayoutError(
            f"{known.name} is not in {data_dir}: name its folder with --data-dir, or {source}"
        )
