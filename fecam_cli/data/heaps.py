"""The photos of a heap, which `sort` and the page copy or show, and so need as files."""

import logging
from collections.abc import Sequence
from pathlib import Path

from fecam_cli.data.catalog import is_source, refuse_archive
from fecam_cli.data.folders import is_image_name, is_junk, note_passed_over
from fecam_cli.data.readers import find_reader, lists, parquet, shards
from fecam_cli.data.sorted_folders import heap_files
from fecam_cli.errors import FecamError, some

log = logging.getLogger(__name__)


def refuse_table(path: Path) -> None:
    """Refuse a list, Parquet files or shards as a heap of photos."""
    reader: object = find_reader(path)
    if reader is shards:
        remedy = "unpack it and name its folder. `fecam predict` reads shards as they are"
        raise FecamError(f"{path} has its photos in tar files, so they cannot be sorted", remedy)
    if reader is parquet or reader is lists:
        kind = parquet.NAME if reader is parquet else lists.NAME
        raise FecamError(
            f"{path} is read as {kind}, and only image files can be sorted",
            "name a folder of photos, or classify these with `fecam predict`",
        )


def check_heap_folder(path: Path) -> None:
    """Refuse anything but a folder whose photos, if it has any, are files."""
    refuse_archive(path)
    refuse_table(path)
    if not path.is_dir():
        raise FecamError(f"{path} is not a folder", "name a folder of photos, or none")


def photos_in(heaps: Sequence[Path], run_dir: Path) -> list[Path]:
    """Return the image files that are named, and those at any depth in the folders.

    Other files that are named beside photos, as a shell's * brings them in, are passed over.
    """
    found, others = [], []
    for heap in heaps:
        if not is_source(heap):
            raise FecamError(f"{heap} does not exist", "check the path")
        if is_junk(heap.name):
            continue
        refuse_archive(heap)
        if heap.is_dir():
            refuse_table(heap)
            entries = heap_files(heap, run_dir)
            note_passed_over(entries.others)
            if entries.folders:
                log.info("leaving out what fecam has written: %s", some(entries.folders))
            found += entries.images
        elif is_image_name(heap.name):
            found.append(heap)
        else:
            others.append(heap)
    if not found:
        for file in others:
            refuse_table(file)
        raise FecamError(f"found no photos in {some(heaps)}", "name a folder of image files")
    if others:
        log.info("passed over %s, as only image files can be sorted", some(others, 3))
    return list({each.absolute(): each for each in found}.values())
