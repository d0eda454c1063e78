"""WebDataset shards: tar files in which 0001.jpg and 0001.cls make one sample."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fecam_cli.data.containers import (
    Container,
    Fetched,
    Member,
    container_splits,
    distinct_names,
    find_containers,
)
from fecam_cli.data.folders import LayoutError, class_name, is_image_name
from fecam_cli.data.readers.cells import label_text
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
BLOCK = 512  # bytes of a tar header, and the unit to which contents are padded
MAX_TEXT = 1 << 20  # bytes of a label or a long name


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a shard, gzipped or not, and turn any error in reading it into one for the user."""
    try:
        with path.open("rb") if path.suffix.lower() == ".tar" else gzip.open(path) as file:
            yield file
    except FecamError:
        raise
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise FecamError(
            f"cannot read {path} as a tar file ({first_line(error)})", "copy or download it again"
        ) from error


class _Shard(Container):
    """A tar file, whose members are read by their place in it."""

    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        with _opened(self.path) as file:
            for member in members:
                file.seek(member.start)
                yield Fetched(member, file.read(member.size))


def _tar_entries(file: Any) -> Iterator[tuple[str, int, int]]:
    """Yield the name, first byte and size of each file in a tar, positioned at that byte.

    `tarfile` takes longer over a small image's header than Pillow takes to decode the image.
    """
    start, long_name = 0, b""
    # A header has its name at 0, size at 124, kind at 156, mark at 257 and folder at 345.
    while True:
        header = file.read(BLOCK)
        if header == bytes(BLOCK):  # the end of the archive
            return
        if len(header) < BLOCK or header[257:262] != b"ustar":
            raise ValueError(f"it is cut short or damaged at byte {start:,}")
        size = int(header[124:136].strip(b" \0") or b"0", 8)
        kind = header[156:157]
        start += BLOCK
        if kind == b"L":  # GNU's record of the next name
            long_name = file.read(min(size, MAX_TEXT)).rstrip(b"\0")
        elif kind == b"x":  # and POSIX's
            found = re.search(rb"(?m)^\d+ path=(.*)$", file.read(min(size, MAX_TEXT)))
            long_name = found[1] if found else b""
        else:
            name = header[:100].partition(b"\0")[0]
            if header[345] and not header[262]:  # POSIX has a folder there, and GNU other things
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind in b"0\0":  # a plain file
                yield (long_name or name).decode(errors="backslashreplace"), start, size
            elif kind in b"12":
                raise ValueError(
                    "it holds links: make it with tar --dereference --hard-dereference"
                )
            long_name = b""
        padding = -size % BLOCK
        start += size + padding
        file.seek(start)


def _sample_files(file: Any) -> Iterator[tuple[str, str, int, int]]:
    """Yield each file's key, suffix, first byte and size. Its name's first dot ends the key."""
    for name, start, size in _tar_entries(file):
        folder, slash, own = name.removeprefix("./").rpartition("/")
        stem, _, suffix = own.partition(".")
        if stem:  # and not hidden, as the ._ files of macOS are
            yield folder + slash + stem, suffix, start, size


def _label_fields(file: Any, key: str, suffix: str, size: int) -> dict[str, object]:
    """Read the next file, and return what may be a label: its text, or its JSON's values."""
    if size >= MAX_TEXT:
        return {}
    text = file.read(size).decode("utf-8-sig", "replace").strip()
    if "\0" in text or "\ufffd" in text:  # an array or a pickle
        return {}
    try:
        record = json.loads(text) if suffix.endswith("json") else text
    except ValueError as error:
        raise LayoutError(f"{key}.{suffix} in {file.name} is not JSON: {error}") from error
    return record if isinstance(record, dict) else {suffix: record}


def _choose_columns(path: Path, settings: Settings) -> tuple[str, str, str]:
    """Return the images' suffix, the label's name and its file's suffix, by the first sample."""
    images, fields = set[str](), dict[str, str]()
    with _opened(path) as file:
        first = next(
            (key for key, suffix, _, _ in _sample_files(file) if is_image_name(f".{suffix}")), ""
        )
        file.seek(0)
        for key, suffix, _, size in _sample_files(file):
            if key != first and images and fields:
                break
            if key == first and is_image_name(f".{suffix}"):
                images.add(suffix)
            elif key == first:
                fields |= dict.fromkeys(_label_fields(file, key, suffix, size), suffix)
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
    return choose_column("image", sorted(images), settings.image_column), label, fields[label]


def _read_shard(
    path: Path, image: str, label: str, label_suffix: str
) -> Iterator[tuple[str, Member, str]]:
    """Return each sample's key, image and label. A sample's files need not be neighbours."""
    shard = _Shard(path)
    members = dict[str, Member]()
    labels = dict[str, str]()
    with _opened(path) as file:
        for key, suffix, start, size in _sample_files(file):
            member = members.get(key)
            is_second_label = suffix == label_suffix and key in labels
            is_second_image = member and member.name == f"{key}.{suffix}"
            if is_second_label or is_second_image:
                raise LayoutError(
                    f"{path} has {key}.{suffix} twice", "give each sample its own name"
                )
            if suffix == label_suffix:
                labels[key] = sys.intern(
                    label_text(_label_fields(file, key, suffix, size).get(label))
                )
            elif suffix == image or (not member and is_image_name(f".{suffix}")):
                members[key] = Member(shard, f"{key}.{suffix}", start, size)
    return ((key, member, labels.get(key, "")) for key, member in members.items())


def _class_names(path: Path) -> list[str]:
    """Return the class names in a list beside the shards, by number; none without a list."""
    folder = path if path.is_dir() else path.parent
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
        for key, member, text in _read_shard(file, *columns):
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
            samples.append(Sample(class_name(f"{name}/{key}"), member, label, split, None, number))
    return samples
