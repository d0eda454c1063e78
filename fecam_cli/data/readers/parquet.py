"""Parquet files with a column of images and one of labels, as Hugging Face publishes data sets."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fecam_cli.data.containers import (
    Container,
    Fetched,
    Member,
    container_splits,
    distinct_names,
    find_containers,
)
from fecam_cli.data.folders import LayoutError, class_name
from fecam_cli.data.readers.columns import choose_column, named_columns
from fecam_cli.data.samples import ImageSource, Sample
from fecam_cli.data.splits import SPLIT_NAMES
from fecam_cli.errors import FecamError, MissingExtraError, first_line
from fecam_cli.settings import Settings

NAME = "Parquet"
LAYOUT = "data/train-*.parquet and data/test-*.parquet, with an image column and a label column"
TAKES = ("image_column", "label_column")
SUFFIXES = (".parquet", ".parq", ".pq")
BATCH_ROWS = 64


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError("Reading Parquet", "parquet") from None
    try:  # with a buffer, it holds one page of a column at a time, however large the row group
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise FecamError(
            f"cannot read {path} as Parquet ({first_line(error)}): copy or download it again. "
            "In a Git clone, `git lfs pull` does that"
        ) from error


class _Images(Container):
    """The image column of one file. A cell holds bytes, a path, or a record with both."""

    def __init__(self, path: Path, column: str) -> None:
        super().__init__(path)
        self.column = column

    def _cells(self, file: Any, group: int) -> Iterator[Any]:
        for batch in file.iter_batches(BATCH_ROWS, [group], [self.column], use_threads=False):
            yield from batch.column(0).to_pylist()

    def read(self, members: Iterable[Member]) -> Iterator[ImageSource]:
        with _opened(self.path) as file:
            sizes = (file.metadata.row_group(k).num_rows for k in range(file.num_row_groups))
            starts, reached = np.array([0, *accumulate(sizes)]), range(0)  # the rows yet to come
            for member in members:
                if member.start not in reached:
                    group = int(starts.searchsorted(member.start, "right")) - 1
                    rows = enumerate(self._cells(file, group), int(starts[group]))
                    reached = range(starts[group], starts[group + 1])
                cell: Any = next(cell for row, cell in rows if row == member.start)
                reached = range(member.start + 1, reached.stop)
                if isinstance(cell, dict):
                    cell = cell["bytes"] or cell.get("path")
                is_path = isinstance(cell, str)
                yield self.path.parent / cell if is_path else Fetched(member, cell or b"")


def _class_lists(schema: Any) -> dict[str, list[str]]:
    """The class names of each column that the `datasets` library wrote as a ClassLabel."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = (info.get("features") or {}).items()
    names = {key: each.get("names") for key, each in features if isinstance(each, dict)}
    return {key: distinct_names(own) for key, own in names.items() if own}


def _columns(schema: Any, settings: Settings) -> tuple[str, str]:
    """The image column and the label column."""
    from pyarrow import types

    def is_text(kind: Any) -> bool:
        return types.is_string(kind) or types.is_large_string(kind)

    def holds_bytes(kind: Any) -> bool:
        record = types.is_struct(kind) and kind.get_field_index("bytes") >= 0
        return record or types.is_binary(kind) or types.is_large_binary(kind)

    def holds_labels(kind: Any) -> bool:
        return is_text(kind) or any(
            is_kind(kind) for is_kind in (types.is_integer, types.is_boolean, types.is_dictionary)
        )

    images = [f.name for f in schema if holds_bytes(f.type)]
    images = images or [f.name for f in schema if is_text(f.type)]
    image = choose_column("image", images, settings.image_column)
    labels = [f.name for f in schema if holds_labels(f.type) and f.name != image]
    likely = [name for name in labels if name in _class_lists(schema)]
    return image, choose_column("label", labels, settings.label_column, likely)


def _samples(path: Path, name: str, split: str, image: str, label: str) -> Iterator[Sample]:
    with _opened(path) as file:
        schema = file.schema_arrow
        if image not in schema.names:
            raise LayoutError(f"{path} has no column '{image}', as the training files have")
        named = {role: schema.names[k] for role, k in named_columns(schema.names).items()}
        wanted = [label, named.get("split"), named.get("domain")]
        table = file.read([column for column in dict.fromkeys(wanted) if column in schema.names])
        images, lists = _Images(path, image), _class_lists(schema)

        def cells(column: str | None) -> list[Any]:
            absent = column not in table.column_names
            return [None] * file.metadata.num_rows if absent else table[column].to_pylist()

        def texts(column: str | None) -> list[str]:
            values, names = cells(column), dict(enumerate(lists.get(str(column), [])))
            if beyond := names and {*values} - {*names, None, -1}:
                raise LayoutError(f"{path} has the {column} {min(beyond)}, and no name for it")
            text = {v: names.get(v) or class_name(str(v)) for v in {*values} - {None, -1}}
            text |= {} if names else {-1: "-1"}  # only a ClassLabel of -1 means that there is none
            return [text.get(value, "") for value in values]

        numbers = {name: number for number, name in enumerate(lists.get(label, []))}
        rows = zip(*map(texts, wanted), strict=True)
        for row, (own, part, domain) in enumerate(rows):
            role = SPLIT_NAMES.get(part.lower(), split) if split == "train" else split
            member = Member(images, str(row), row)
            yield Sample(f"{name}/{row}", member, own, role, domain or None, numbers.get(own))


def matches(path: Path) -> bool:
    return bool(find_containers(path, SUFFIXES))


def read(path: Path, settings: Settings) -> list[Sample]:
    files = container_splits(path, find_containers(path, SUFFIXES))
    first = next((file for file, _, split in files if split == "train"), files[0][0])
    with _opened(first) as file:
        try:
            columns = _columns(file.schema_arrow, settings)
        except LayoutError as error:
            raise LayoutError(f"cannot read {first}: {error}") from error
    return [sample for each in files for sample in _samples(*each, *columns)]
