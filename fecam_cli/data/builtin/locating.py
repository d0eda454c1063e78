"""Finding a built-in data set on disk, and knowing one by its layout."""

from collections.abc import Iterator
from pathlib import Path

from fecam_cli.data.builtin import BUILTIN
from fecam_cli.data.builtin.base import Builtin
from fecam_cli.data.folders import LayoutError, expecting, listing, subfolders
from fecam_cli.data.splits import split_folders

KAGGLE_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")


def with_wrapped_folders(folder: Path, depth: int = 3) -> Iterator[Path]:
    """Yield the folder, then the folders that it merely wraps, as unpacking leaves them."""
    yield folder
    children = subfolders(folder)
    name = folder.resolve().name
    wrapped = [child for child in children if len(children) == 1 or child.name == name]
    if depth and wrapped and not split_folders(folder):
        yield from with_wrapped_folders(wrapped[0], depth - 1)
    yield from (folder / inner for inner in KAGGLE_FOLDERS if (folder / inner).is_dir())


def recognize(root: Path) -> Builtin | None:
    """Return the known data set in `root`: by its layout, else by its name and layout."""
    name = root.resolve().name
    by_layout = (known for known in BUILTIN.values() if known.matches(root))
    by_name = (known for known in BUILTIN.values() if known.is_called(name) and known.fits(root))
    return next(by_layout, None) or next(by_name, None)


def _folders_called(known: Builtin, parent: Path) -> list[Path]:
    """Return the folders in `parent` that have one of the data set's names."""
    return [folder for folder in subfolders(parent) if known.is_called(folder.name)]


def find(known: Builtin, parent: Path) -> Path | None:
    """Return the data set's folder, if that is `parent` or lies in it."""
    tops = _folders_called(known, parent)
    tops += [inner for top in tops for inner in _folders_called(known, top)]
    if known.drawn_from:
        tops += _folders_called(BUILTIN[known.drawn_from], parent)
    for top in (*tops, parent):
        for root in with_wrapped_folders(top):
            if not known.fits(root):
                continue
            recognized = recognize(root)
            if recognized is None or recognized.name in (known.name, known.drawn_from):
                return root
    return None


class NotDownloadedError(LayoutError):
    """A data set is missing, and could be downloaded."""


def obtain(known: Builtin, data_dir: Path, download: bool) -> Path:
    """Find the data set's folder, or make it from an archive or a download."""
    # Listed before the search: a folder that another job finishes meanwhile is no wrong layout.
    taken = [folder for folder in _folders_called(known, data_dir) if any(listing(folder))]
    if root := find(known, data_dir):
        return root
    from fecam_cli.data.builtin.archives import install  # its imports would slow every command

    archive = known.archive
    with expecting(known.layout):
        if archive:
            copies = (folder / archive.file for folder in (data_dir, *taken))
            local = next((copy for copy in copies if copy.is_file()), None)
            if local or (archive.url and download and not taken):
                taken = [install(archive, local.parent if local else data_dir, local)]
                if root := find(known, taken[0]):
                    return root
        if taken:
            raise LayoutError(
                f"{taken[0]} does not hold {known.name}",
                "rearrange or remove it, or pass its path as --dataset to read it as plain image "
                "folders",
            )
        cause = f"{known.name} is not in {data_dir}"
        if archive and archive.url:
            raise NotDownloadedError(
                cause,
                f"name its folder with --data-dir, or download {archive.url} to there, "
                f"as `fecam fetch --dataset {known.name}` does",
            )
        raise LayoutError(cause, f"name its folder with --data-dir, or {known.where}")
