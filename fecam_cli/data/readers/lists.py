"""Data sets given as a list of images: path, label, and perhaps split and domain."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PureWindowsPath

from fecam_cli.data.folders import IMAGE_SUFFIXES, LayoutError, class_name, is_image_name, walk
from fecam_cli.data.readers.list_rows import Row, to_rows
from fecam_cli.data.readers.list_syntax import IMAGE_NAME, Parser, parse_json_lines
from fecam_cli.data.samples import Sample
from fecam_cli.data.splits import by_split, split_named
from fecam_cli.data.text import read_text, whole_number
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.settings import COLUMNS, Settings

log = logging.getLogger(__name__)

NAME = "an image list"
LAYOUT = "path,label,split,domain\ncats/001.jpg,cat,train,indoor   (split and domain are optional)"
TAKES = COLUMNS
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
ARCHIVES = (".zip", ".gz", ".7z", ".rar")
NOT_LISTS = {
    **dict.fromkeys(ARCHIVES, "unpack it and name its folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save it as CSV"),
    ".json": "export it as CSV, or with one object on each line as .jsonl",
    **dict.fromkeys((".pkl", ".pth", ".ckpt", ".onnx"), "weights go to --checkpoint"),
    ".arrow": "write it as Parquet, with `Dataset.to_parquet`",
    **dict.fromkeys(IMAGE_SUFFIXES, "name a folder of class folders, or give `add` a --label"),
    **dict.fromkeys((".npz", ".npy", ".pt", ".safetensors"), "features are read by `fecam import`"),
}
SEARCH_DEPTH = 3  # of the folders in which an image is looked for by its name


class _ImageIndex:
    """The images near a list, for ids that lack their suffix or their folder."""

    def __init__(self, bases: list[Path]) -> None:
        self.bases = bases

    @cached_property
    def by_name(self) -> dict[str, list[tuple[Path, Path]]]:
        """The images under each file name and stem, each with the base that it lies in."""
        found = defaultdict(list)
        for base in self.bases:
            for _, entries in walk(base, SEARCH_DEPTH):
                for image in entries.images:
                    for name in {image.name, image.stem}:
                        found[class_name(name)].append((base, image))
        return found

    def candidates(self, written: str) -> list[tuple[Path, Path]]:
        """Return each image whose path ends as `written`, with the base that it lies in."""
        *folders, name = class_name(written).replace("\\", "/").removeprefix("./").split("/")
        ending = "/" + "".join(f"{folder}/" for folder in folders)
        found = self.by_name.get(name) or self.by_name.get(whole_number(name), [])
        if not folders:
            return found
        return [
            (base, image)
            for base, image in found
            if class_name(f"/{image.parent.as_posix()}/").endswith(ending)
        ]

    def knows(self, cell: str) -> bool:
        """Return whether a cell names any of the images."""
        return bool(self.candidates(cell))

    def locate(self, row: Row, split: str | None) -> tuple[str, Path]:
        """Return the id and the file of a row's image. Of several, it is that in `split`."""
        found = self.candidates(row.image)
        if not found:
            return row.image, self.bases[0] / row.image
        base = found[0][0]
        images = [image for place, image in found if place == base]
        if len(images) > 1:
            images = by_split(base, images).get(split or "train", images)
        if len(images) > 1:
            raise LayoutError(
                f"'{row.image}' on line {row.line} could be {some(images)}",
                "write whole paths. For a --dataset, --data-dir may name the images' folder",
            )
        return images[0].relative_to(base).as_posix(), images[0]


def resolve_path(written: str, base: Path) -> tuple[str, Path]:
    """Return a listed path with "/", and its file, trying other systems' spellings of it.

    A file that is missing is returned too, to be reported as a broken image later on.
    """
    windows = PureWindowsPath(written)
    spellings = [windows.as_posix(), written]
    if windows.drive or windows.root:  # from another machine: its end may lie here
        spellings += ["/".join(windows.parts[start:]) for start in range(1, len(windows.parts))]
    for spelling in spellings:
        for form in (spelling, *(unicodedata.normalize(f, spelling) for f in ("NFC", "NFD"))):
            path = base / os.fsdecode(form.encode())
            if os.path.lexists(path):
                return spelling, path
    return spellings[0], base / spellings[0]


def _choose_locator(
    rows: list[Row], bases: list[Path], index: _ImageIndex
) -> Callable[[Row, str | None], tuple[str, Path]]:
    """Return a function from a row and its split to the id and the file of its image.

    Paths start at the first base in which any of them lies. Failing that, images go by their names.
    """
    for base in bases:
        paths = (resolve_path(row.image, base)[1] for row in rows)
        if any(os.path.lexists(path) and not path.is_dir() for path in paths):
            return lambda row, _: resolve_path(row.image, base)
    if any(index.knows(row.image) for row in rows):
        return index.locate
    raise LayoutError(
        f"none of its images exists, such as {resolve_path(rows[0].image, bases[0])[1]} on line "
        f"{rows[0].line}",
        "write paths from the list's folder, or only the files' names. For a --dataset, --data-dir "
        "may name their folder instead",
    )


def _to_samples(
    rows: list[Row], bases: list[Path], index: _ImageIndex, split: str | None
) -> list[Sample]:
    """Return a sample for each row. A repeated row is passed over, unless it disagrees."""
    samples = []
    locate = _choose_locator(rows, bases, index)
    seen: dict[Path, tuple[int, tuple[str | None, ...]]] = {}
    for row in rows:
        role = row.split or "train"
        written, path = locate(row, row.split or split)
        if is_image_name(rows[0].image) and not (is_image_name(written) or path.is_file()):
            raise LayoutError(f"line {row.line} has '{row.image}' for an image", "delete the line")
        label, domain = row.label, row.domain
        line, earlier = seen.setdefault(path, (row.line, (label, role, domain)))
        if earlier != (label, role, domain):
            raise LayoutError(f"lines {line} and {row.line} disagree on {row.image}", "delete one")
        if line == row.line:
            samples.append(Sample(class_name(written), path, label, role, domain))
    if len(seen) < len(rows):
        log.info("passed over %s", counted(len(rows) - len(seen), "repeated row"))
    return samples


def read_list(path: Path, settings: Settings, split: str | None) -> tuple[list[Sample], str | None]:
    """Return the listed samples, and their labels' heading. The list is that of `split`.

    Relative paths start at the list's folder, or else at `--data-dir`.
    """
    bases = list(dict.fromkeys([path.parent, Path(settings.data_dir or path.parent)]))
    index, text = _ImageIndex(bases[::-1]), read_text(path)
    is_image = is_image_name if IMAGE_NAME.search(text) else index.knows
    try:
        parse = parse_json_lines if path.suffix.lower() == ".jsonl" else Parser(is_image).parse
        rows, heading = to_rows(*parse(text), settings, is_image)
        return _to_samples(rows, bases, index, split), heading
    except LayoutError as error:
        cause = f"cannot read the image list {path}: {error.cause}"
        raise type(error)(cause, error.remedy) from error
    except OSError as error:
        raise LayoutError(f"cannot read the image list {path}: {error}") from error


def matches(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the samples of a list, or say what to do with a file of another kind."""
    if remedy := NOT_LISTS.get(path.suffix.lower()):
        raise FecamError(f"{path} is not a list of images", remedy)
    return read_list(path, settings, split_named(path.name))[0]
