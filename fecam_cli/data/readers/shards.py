"""WebDataset shards: tar files in which 0001.jpg and 0001.cls make one sample."""

import gzip
import json
import re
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
from fecam_cli.data.readers.columns import choose_column
from fecam_cli.data.samples import ImageSource, Sample
from fecam_cli.data.text import read_lines
from fecam_cli.errors import FecamError, first_line
from fecam_cli.settings import Settings

NAME = "WebDataset shards"
LAYOUT = "train-*.tar and test-*.tar, each with 0001.jpg, 0001.cls, 0002.jpg, 0002.cls, …"
TAKES = ("image_column", "label_column")
SUFFIXES = (".tar", ".tar.gz", ".tgz")
CLASS_LISTS = ("classnames.txt", "classes.txt")
BLOCK = 512
MAX_TEXT = 1 << 20  # bytes of a label or a long name

Parts = dict[str, tuple[str, int, int]]  # by suffix: each file's name, first byte and size


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") if path.suffix.lower() == ".tar" else gzip.open(path) as file:
            yield file
    except FecamError:
        raise
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise FecamError(
            f"cannot read {path} as a tar file ({first_line(error)}): copy or download it again"
        ) from error


class _Shard(Container):
    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        with _opened(self.path) as file:
            for member in members:
                file.seek(member.start)
                yield Fetched(member, file.read(member.size))


def _entries(file: Any) -> Iterator[tuple[str, int, int]]:
    """The name, first byte and size of each file. `tarfile` takes longer than decoding them."""
    start, long_name = 0, b""
    while (header := file.read(BLOCK)) != bytes(BLOCK):
        if len(header) < BLOCK or header[257:262] != b"ustar":
            raise ValueError(f"it is cut short or damaged at byte {start:,}")
        size, kind = int(header[124:136].strip(b" \0") or b"0", 8), header[156:157]
        start += BLOCK
        if kind == b"L":  # GNU's record of the next name
            long_name = file.read(min(size, MAX_TEXT)).rstrip(b"\0")
        elif kind == b"x":  # and POSIX's
            found = re.search(rb"(?m)^\d+ path=(.*)$", file.read(min(size, MAX_TEXT)))
            long_name = found[1] if found else b""
        else:
            name = header[:100].partition(b"\0")[0]
            if header[345] and not header[262]:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind in b"0\0":
                yield (long_name or name).decode(errors="backslashreplace"), start, size
            elif kind in b"12":
                raise ValueError(
                    "it holds links: make it with tar --dereference --hard-dereference"
                )
            long_name = b""
        file.seek(start := start + size + -size % BLOCK)


def _grouped(path: Path) -> dict[str, tuple[Parts, dict[str, bytes]]]:
    """Each sample's images and other files, by its key: its name up to the first dot."""
    samples: dict[str, tuple[Parts, dict[str, bytes]]] = {}
    with _opened(path) as file:
        for name, start, size in _entries(file):
            folder, slash, own = name.removeprefix("./").rpartition("/")
            stem, _, suffix = own.partition(".")
            if not stem:  # hidden, as the ._ files of macOS are
                continue
            images, texts = samples.setdefault(folder + slash + stem, ({}, {}))
            if suffix in images or suffix in texts:
                raise LayoutError(f"{path} has {name} twice: give each sample a name of its own")
            if is_image_name(own):
                images[suffix] = folder + slash + own, start, size
            elif size < MAX_TEXT:
                texts[suffix] = file.read(size)
    return samples


def _fields(texts: dict[str, bytes]) -> dict[str, Any]:
    """What may be a sample's label: the text of each small file, and the values in its JSON."""
    fields = {key: data.decode("utf-8-sig", "replace").strip() for key, data in texts.items()}
    record = json.loads(fields.pop("json", "{}"))
    values = record.items() if isinstance(record, dict) else [("json", record)]
    return {key: value for key, value in values if isinstance(value, int | str)} | fields


def _class_names(path: Path) -> list[str]:
    lists = [(path if path.is_dir() else path.parent) / name for name in CLASS_LISTS]
    return next((distinct_names(read_lines(file)) for file in lists if file.is_file()), [])


def matches(path: Path) -> bool:
    return bool(find_containers(path, SUFFIXES))


def read(path: Path, settings: Settings) -> list[Sample]:
    files = container_splits(path, find_containers(path, SUFFIXES))
    names, samples, image, label = _class_names(path), [], "", ""
    for file, name, split in sorted(files, key=lambda each: each[2] != "train"):
        shard = _Shard(file)
        for key, (images, texts) in _grouped(file).items():
            if not images:
                continue
            try:
                if not label:  # the first sample shows where all have theirs
                    if not texts:
                        raise LayoutError(
                            "it has no label. If this is an archive of class folders, unpack it"
                        )
                    image = choose_column("image", list(images), settings.image_column)
                    fields = [f for f in _fields(texts) if f != "txt" or settings.label_column]
                    label = choose_column("label", fields, settings.label_column)
                own = {label: texts[label]} if label in texts else texts
                text = class_name(str(_fields(own).get(label, "")))
            except ValueError as error:
                raise LayoutError(f"cannot read the sample {key} in {file}: {error}") from error
            number = int(text) if names and text.isdecimal() else None
            if number is not None and number >= len(names):
                raise LayoutError(
                    f"{file} has the class {number}, and the list of names is shorter"
                )
            text = "" if text == "-1" else text if number is None else names[number]
            member = Member(shard, *images.get(image) or images[min(images)])
            samples.append(Sample(class_name(f"{name}/{key}"), member, text, split, None, number))
    if not samples:
        raise LayoutError(f"found no images in {path}")
    return samples
