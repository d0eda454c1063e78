"""Parquet files with a column of images and one of labels, as Hugging Face publishes data sets."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from fecam_cli.data.containers import (
    DEPTH,
    Container,
    Fetched,
    Member,
    container_splits,
    distinct_names,
    find_containers,
)
from fecam_cli.data.folders import LayoutError
from fecam_cli.data.readers.cells import is_about_splits, label_text, split_of
from fecam_cli.data.readers.columns import choose_column, named_columns
from fecam_cli.data.samples import ImageSource, Sample
from fecam_cli.errors import FecamError, MissingExtraError, first_line
from fecam_cli.settings import COLUMNS, Settings

NAME = "Parquet"
LAYOUT = "data/train-*.parquet and data/test-*.parquet, with an image column and a label column"
TAKES = COLUMNS
SUFFIXES = (".parquet", ".parq", ".pq")
BATCH_ROWS = 64


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a Parquet file, and turn any error in reading it into one for the user."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError("Reading Parquet", "parquet") from None
    try:  # with a buffer, it holds one page of a column at a time, however large the row group
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise FecamError(
            f"cannot read {path} as Parquet ({first_line(error)})",
            "copy or download it again. In a Git clone, `git lfs pull` does that",
        ) from error


class _ImageColumn(Container):
    """The image column of one file. A cell holds bytes, a path, or a record with both."""

    def __init__(self, path: Path, column: str) -> None:
        super().__init__(path)
        self.column = column

    def _cells(self, file: Any, group: int) -> Iterator[Any]:
        """Yield the cells of one row group, holding only a batch of them at a time."""
        for batch in file.iter_batches(BATCH_ROWS, [group], [self.column], use_threads=False):
            yield from batch.column(0).to_pylist()

    def _file_at(self, written: str) -> Path:
        """Return the image at a path from this file's folder, or from the data set's above it."""
        name = os.fsdecode(written.encode())  # whatever the locale
        places = [folder / name for folder in self.path.absolute().parents[:DEPTH]]
        return next(filter(Path.exists, places), places[0])

    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        """Yield each member's image. A row group is read once for members in rising order."""
        with _opened(self.path) as file:
            sizes = (file.metadata.row_group(k).num_rows for k in range(file.num_row_groups))
            starts = np.array([0, *accumulate(sizes)])  # the first row of each group
            unread = range(0)  # the rows that the open group has yet to give
            for member in members:
                if member.start not in unread:
                    group = int(starts.searchsorted(member.start, "right")) - 1
                    rows = enumerate(self._cells(file, group), int(starts[group]))
                    unread = range(starts[group], starts[group + 1])
                cell: Any = next(cell for row, cell in rows if row == member.start)
                unread = range(member.start + 1, unread.stop)
                if isinstance(cell, dict):
                    cell = cell["bytes"] or cell.get("path")
                if isinstance(cell, str):
                    yield self._file_at(cell)
                else:
                    yield Fetched(member, cell or b"")


def _class_lists(schema: Any) -> dict[str, list[str]]:
    """Return the class names of each column that `datasets` wrote as a ClassLabel."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = (info.get("features") or {}).items()
    names = {key: each.get("names") for key, each in features if isinstance(each, dict)}
    return {key: distinct_names(own) for key, own in names.items() if own}


def _partitions(name: str) -> dict[str, str]:
    """Return the columns that a partitioned file has in its folders' names, as in label=cat."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {column: unquote(value) for column, is_pair, value in pairs if is_pair}


def _choose_columns(schema: Any, more: Iterable[str], settings: Settings) -> tuple[str, str]:
    """Return the names of the image column and the label column, which may be in `more`."""
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        record = types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return record or types.is_binary(kind) or types.is_large_binary(kind)

    texts = [f.name for f in schema if types.is_string(f.type) or types.is_large_string(f.type)]
    images = [f.name for f in schema if holds_bytes(f.type)]
    image = choose_column("image", images or texts, settings.image_column)
    labels = [name for name in (*schema.names, *more) if name not in (image, *images)]
    return image, choose_column("label", labels, settings.label_column, list(_class_lists(schema)))


def _read_file(path: Path, name: str, split: str, image: str, label: str) -> Iterator[Sample]:
    """Yield the samples of one file, whose ids start with `name`. No image is read."""
    with _opened(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        if image not in schema.names:
            raise LayoutError(f"{path} has no column '{image}', as the training files have")
        named = {role: schema.names[k] for role, k in named_columns(schema.names).items()}
        wanted = [label, named.get("split", ""), named.get("domain", "")]
        table = file.read([column for column in dict.fromkeys(wanted) if column in schema.names])
    images = _ImageColumn(path, image)
    lists = _class_lists(schema)

    def texts(column: str) -> list[str]:
        """Return a column as text, with names for class numbers; "" where it is missing."""
        if column not in table.column_names:
            return [label_text(_partitions(name).get(column))] * count
        found = [sys.intern(label_text(value)) for value in table[column].to_pylist()]
        if column not in lists:
            return found
        names = {str(k): each for k, each in enumerate(lists[column])} | {"": "", "-1": ""}
        if beyond := set(found) - names.keys():
            raise LayoutError(f"{path} has the {column} {min(beyond)}, and no name for it")
        return [names[text] for text in found]

    numbers = {each: number for number, each in enumerate(lists.get(label, []))}
    labels, parts, domains = map(texts, wanted)
    has_splits = split == "train" and is_about_splits(wanted[1], parts)
    for row, (text, part, domain) in enumerate(zip(labels, parts, domains, strict=True)):
        role = split_of(part, path, wanted[1]) if part and has_splits else split
        member = Member(images, str(row), row)
        yield Sample(f"{name}/{row}", member, text, role, domain or None, numbers.get(text))


def matches(path: Path) -> bool:
    return bool(find_containers(path, SUFFIXES))


def read(path: Path, settings: Settings) -> list[Sample]:
    """Return the samples of all Parquet files at a path, by the columns of the first."""
    files = container_splits(path, SUFFIXES)
    first, name, _ = files[0]
    with _opened(first) as file:
        try:
            columns = _choose_columns(file.schema_arrow, _partitions(name), settings)
        except LayoutError as error:
            raise LayoutError(f"cannot read {first}: {error.cause}", error.remedy) from error
    samples: list[Sample] = []
    for part, name, split in files:
        samples += _read_file(part, name, split, *columns)
    return samples
