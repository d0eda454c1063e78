"""Data sets given as a list of images: path, label, and perhaps split and domain."""

import logging
import os
import unicodedata
from pathlib import Path, PureWindowsPath

from fecam_cli.data.folders import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    LayoutError,
    class_name,
    is_image_name,
)
from fecam_cli.data.readers.list_syntax import Row, parse_rows
from fecam_cli.data.samples import Sample
from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError, counted
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

LAYOUT = "path,label,split,domain\ncats/001.jpg,cat,train,indoor   (split and domain are optional)"
NOT_LISTS = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz"), "unpack it and name its folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save it as CSV"),
    **dict.fromkeys(IMAGE_SUFFIXES, "name a folder of class folders, or give `add` a --label"),
    **dict.fromkeys((".npz", ".npy"), "features are read by `fecam import`"),
}


def matches(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()


def read(path: Path, settings: Settings) -> list[Sample]:
    """The listed samples. Relative paths start at the list's folder, or else at `--data-dir`."""
    if remedy := NOT_LISTS.get(path.suffix.lower()):
        raise FecamError(f"{path} is not a list of images: {remedy}")
    try:
        rows = parse_rows(read_text(path))
        return _samples(rows, _base(rows, [path.parent, Path(settings.data_dir or path.parent)]))
    except (LayoutError, OSError) as error:
        raise LayoutError(f"cannot read the image list {path}: {error}") from error


def _samples(rows: list[Row], base: Path) -> list[Sample]:
    samples = []
    seen: dict[Path, tuple[int, tuple[str | None, ...]]] = {}
    for row in rows:
        role = SPLIT_NAMES.get((row.split or "train").lower())
        if role is None:
            raise LayoutError(f"line {row.line} has the split '{row.split}': write train or test")
        written, path = _locate(row.path, base)
        if not (is_image_name(written) or path.is_file()):  # such as a row of totals
            raise LayoutError(f"line {row.line} has '{row.path}' for an image: delete the line")
        label, domain = class_name(row.label), row.domain and class_name(row.domain)
        line, earlier = seen.setdefault(path, (row.line, (label, role, domain)))
        if earlier != (label, role, domain):
            raise LayoutError(f"lines {line} and {row.line} disagree on {row.path}: delete one")
        if line == row.line:
            samples.append(Sample(class_name(written), path, label, role, domain))
    if len(seen) < len(rows):
        log.info("passed over %s", counted(len(rows) - len(seen), "repeated row"))
    return samples


def _base(rows: list[Row], candidates: list[Path]) -> Path:
    for base in candidates:
        if any(os.path.lexists(_locate(row.path, base)[1]) for row in rows):
            return base
    raise LayoutError(
        f"none of its images exists, such as {_locate(rows[0].path, candidates[0])[1]} on line "
        f"{rows[0].line}: write paths from the list's folder, or name their folder with --data-dir"
    )


def _locate(written: str, base: Path) -> tuple[str, Path]:
    """A listed path with "/", and its file. One that is missing is a broken image later on."""
    windows = PureWindowsPath(written)
    spellings = [windows.as_posix(), written]
    if windows.drive:  # from another machine: its end may lie here
        spellings += ["/".join(windows.parts[start:]) for start in range(1, len(windows.parts))]
    for spelling in spellings:
        for form in (spelling, *(unicodedata.normalize(f, spelling) for f in ("NFC", "NFD"))):
            if os.path.lexists(path := base / os.fsdecode(form.encode())):
                return spelling, path
    return spellings[0], base / spellings[0]
