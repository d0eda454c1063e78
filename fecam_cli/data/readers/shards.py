"""WebDataset shards: tar files in which 0001.jpg and 0001.cls make one sample."""

import gzip
import json
import sys
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from fecam_cli.data.containers import (
    Container,
    Fetched,
    Member,
    container_splits,
    distinct_names,
    find_containers,
)
from fecam_cli.data.folders import LayoutError, class_name, is_image_name
from fecam_cli.data.patterns import pattern_folder
from fecam_cli.data.readers.cells import label_text, split_of
from fecam_cli.data.readers.columns import choose_column, named_columns
from fecam_cli.data.samples import ImageSource, Sample
from fecam_cli.data.text import read_lines
from fecam_cli.errors import FecamError, first_line, some
from fecam_cli.settings import COLUMNS, Settings

NAME = "WebDataset shards"
LAYOUT = "train-*.tar and test-*.tar, each with 0001.jpg, 0001.cls, 0002.jpg, 0002.cls, …"
TAKES = COLUMNS
SUFFIXES = (".tar", ".tar.gz", ".tgz")
CLASS_LISTS = ("classnames.txt", "classes.txt")
MAX_TEXT = 1 << 20  # bytes of a label


class _StrictHeader(tarfile.TarInfo):
    """A header that fails where it is damaged. `tarfile` would take it for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from error


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a shard, compressed or not, and turn any error in reading it into one for the user."""
    options: Any = {"encoding": "utf-8", "errors": "backslashreplace", "ignore_zeros": True}
    try:
        with tarfile.open(path, tarinfo=_StrictHeader, **options) as archive:
            yield archive
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        reason = first_line(error).rstrip(":")
        raise FecamError(
            f"cannot read {path} as a tar file ({reason})", "copy or download it again"
        ) from error


def _content(archive: Any, start: int, size: int) -> bytes:
    archive.fileobj.seek(start)
    return archive.fileobj.read(size)


class _Shard(Container):
    """A tar file, whose members are read by their place in it."""

    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        with _opened(self.path) as archive:
            for member in members:
                yield Fetched(member, _content(archive, member.start, member.size))


def _sample_files(archive: Any) -> Iterator[tuple[str, str, int, int]]:
    """Yield each file's key, suffix, first byte and size. Its name's first dot ends the key."""
    for entry in iter(archive.next, None):
        archive.members.clear()  # or it would keep every header
        if entry.issparse() or entry.issym() or entry.islnk():
            raise FecamError(
                f"{entry.name} in {archive.name} is a link or a sparse file",
                "make it with tar --dereference --hard-dereference, and without --sparse",
            )
        folder, slash, own = entry.name.removeprefix("./").rpartition("/")
        stem, _, suffix = own.partition(".")
        if stem and entry.isfile():  # and not hidden, as the ._ files of macOS are
            yield folder + slash + stem, suffix.lower(), entry.offset_data, entry.size


def _fields(archive: Any, key: str, suffix: str, start: int, size: int) -> dict[str, object]:
    """Read one file, and return what may be a label: its text, or its JSON's values."""
    if size >= MAX_TEXT:
        return {}
    text = _content(archive, start, size).decode("utf-8-sig", "replace").strip()
    if "\0" in text or "\ufffd" in text:  # an array or a pickle
        return {}
    try:
        record = json.loads(text) if suffix.endswith("json") else text
    except ValueError as error:
        raise LayoutError(f"{key}.{suffix} in {archive.name} is not JSON: {error}") from error
    return record if isinstance(record, dict) else {suffix: record}


class _Columns(NamedTuple):
    image: str  # the suffix of the images
    label: str  # the name of the field
    label_suffix: str
    split_suffix: str | None  # of the file that has a field "split"


def _choose_columns(path: Path, settings: Settings) -> _Columns:
    """Return where each sample has its image, its label and any split, going by the first one."""
    images, fields = set[str](), dict[str, str]()
    with _opened(path) as archive:
        keys = (key for key, suffix, *_ in _sample_files(archive) if is_image_name(f".{suffix}"))
        first = next(keys, "")
    with _opened(path) as archive:
        for key, suffix, start, size in _sample_files(archive):
            if key != first and images and fields:
                break
            if key == first and is_image_name(f".{suffix}"):
                images.add(suffix)
            elif key == first:
                fields |= dict.fromkeys(_fields(archive, key, suffix, start, size), suffix)
    if not fields:
        raise LayoutError(
            f"{path} has no image with a label",
            "if it is an archive of class folders, unpack it. Otherwise give each image a .cls "
            "file with its class as text",
        )
    if not (settings.label_column or "label" in named_columns(list(fields))):
        raise LayoutError(
            f"{path} has no .cls files", f"set --label-column to one of {some(fields)}"
        )
    label = choose_column("label", list(fields), settings.label_column)
    image = choose_column("image", sorted(images), settings.image_column)
    return _Columns(image, label, fields[label], fields.get("split"))


def _read_shard(path: Path, columns: _Columns) -> Iterator[tuple[str, Member, str, str | None]]:
    """Return each sample's key, image, label and split. Its files need not be neighbours.

    A key that comes again after other samples, once it has its image and label, is a new sample.
    """
    shard, repeats, last_key = _Shard(path), Counter[str](), None
    members, labels, splits = dict[str, Member](), dict[str, str](), dict[str, str]()
    with _opened(path) as archive:
        for key, suffix, start, size in _sample_files(archive):
            name = f"{key} ({repeats[key]})" if key in repeats else key
            member = members.get(name)
            is_second_label = suffix == columns.label_suffix and name in labels
            is_second_split = suffix == columns.split_suffix and name in splits
            if is_second_label or is_second_split or (member and member.name == f"{name}.{suffix}"):
                if key == last_key or not (member and name in labels):
                    raise LayoutError(
                        f"{path} has {key}.{suffix} twice", "give each sample its own name"
                    )
                repeats[key] = max(repeats[key], 1) + 1
                name, member = f"{key} ({repeats[key]})", None
            last_key = key
            if suffix in (columns.label_suffix, columns.split_suffix):
                fields = _fields(archive, key, suffix, start, size)
                if suffix == columns.label_suffix:
                    labels[name] = sys.intern(label_text(fields.get(columns.label)))
                if fields.get("split"):
                    splits[name] = split_of(str(fields["split"]), f"{key} in {path}")
            elif suffix == columns.image or (not member and is_image_name(f".{suffix}")):
                members[name] = Member(shard, f"{name}.{suffix}", start, size)
    return ((key, each, labels.get(key, ""), splits.get(key)) for key, each in members.items())


def _class_names(path: Path) -> list[str]:
    """Return the class names in a list beside the shards, by number; none without a list."""
    folder = path if path.is_dir() else pattern_folder(path)
    for name in CLASS_LISTS:
        if (folder / name).is_file():
            return distinct_names(read_lines(folder / name))
    return []


def matches(path: Path) -> bool:
    return bool(find_containers(path, SUFFIXES))


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the samples of all shards at a path. The label -1 means that there is none."""
    files = container_splits(path, SUFFIXES)
    names = _class_names(path)
    columns = _choose_columns(files[0][0], settings)
    samples = []
    for file, name, split in files:
        for key, member, text, own_split in _read_shard(file, columns):
            number = int(text) if names and text.isdecimal() else None
            if number is not None and number >= len(names):
                raise LayoutError(
                    f"{file} has the class {number}, and {CLASS_LISTS[0]} has only {len(names)} "
                    "names",
                    "write one on each line, from class 0",
                )
            if number is not None:
                label = names[number]
            elif text == "-1":
                label = ""
            else:
                label = text
            role = own_split if own_split and split == "train" else split
            samples.append(Sample(class_name(f"{name}/{key}"), member, label, role, None, number))
    return samples
