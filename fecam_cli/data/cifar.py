"""CIFAR-10 and CIFAR-100 from their pickles, read without running anything that these name."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.dataset import Dataset, Pixels, Split
from fecam_cli.data.folders import LayoutError
from fecam_cli.data.holdout import Holdout
from fecam_cli.errors import FecamError, first_line, some
from fecam_cli.limits import check_class_count


class _Recipe:
    """Stands in for a call into NumPy, and only keeps what the call was given."""

    arguments: tuple[Any, ...] = ()
    state: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """Builds lists, dicts, numbers and strings, and recipes in place of arrays."""

    def find_class(self, module: str, name: str) -> type[_Recipe]:
        array_part = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if (module.startswith("numpy") and array_part) or (module, name) == ("_codecs", "encode"):
            return _Recipe
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _integers(value: Any) -> NDArray[np.integer[Any]]:
    """The array that a recipe describes, or that a list holds."""
    if not isinstance(value, _Recipe):
        return np.array(value, np.int64)
    if value.state:
        _, shape, dtype, by_column, data = value.state
    else:  # protocol 5
        data, dtype, shape, order = value.arguments[:4]
        by_column = order == "F"
    if isinstance(data, _Recipe):  # Python 3 writes bytes as text under protocol 2
        data = data.arguments[0]
    if dtype.arguments[0] not in ("u1", "i4", "i8"):
        raise ValueError("it has an array of other things than integers")
    buffer = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(buffer, dtype.arguments[0]).reshape(shape, order="F" if by_column else "C")


def _pixels(data: Any) -> Pixels:
    """The (N, 32, 32, 3) images in N rows of three colour planes."""
    rows = _integers(data).astype(np.uint8, casting="safe", copy=False)
    return rows.reshape(len(rows), 3, 32, 32).transpose(0, 2, 3, 1)


@contextmanager
def _unpickled(path: Path) -> Iterator[dict[str, Any]]:
    """The file's contents. Any error in using them is reported as a fault of the file."""
    try:
        with path.open("rb") as file:
            contents = _InertUnpickler(file, encoding="latin1").load()
        yield {key.decode() if isinstance(key, bytes) else key: contents[key] for key in contents}
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise FecamError(
            f"cannot read {path} as a CIFAR file ({reason}): "
            f"delete {path.parent} and download or unpack it again"
        ) from error


@dataclass(frozen=True, kw_only=True)
class Cifar:
    """The names of the files and keys of one edition."""

    name: str
    meta: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    names_key: str
    labels_key: str

    @property
    def _files(self) -> tuple[str, ...]:
        return (self.meta, *self.train, *self.test)

    def matches(self, root: Path) -> bool:
        return sum((root / name).is_file() for name in self._files) >= 2

    def read(self, root: Path, _: Holdout) -> Dataset:
        if missing := [name for name in self._files if not (root / name).is_file()]:
            raise LayoutError(f"{root} lacks {some(missing)}: unpack it again")
        with _unpickled(root / self.meta) as meta:
            names = [n.decode() if isinstance(n, bytes) else str(n) for n in meta[self.names_key]]
        check_class_count(len(names), root)
        train, test = (self._split(root, files, len(names)) for files in (self.train, self.test))
        return Dataset(name=self.name, class_names=names, train=train, test=test)

    def _split(self, root: Path, files: tuple[str, ...], classes: int) -> Split:
        images, labels = [], []
        for name in files:
            with _unpickled(root / name) as batch:
                images.append(_pixels(batch["data"]))
                labels.append(_integers(batch[self.labels_key]).astype(np.int64))
                if labels[-1].shape != (len(images[-1]),):
                    raise ValueError("it does not have one label for each image")
                if not 0 <= labels[-1].min() <= labels[-1].max() < classes:
                    raise ValueError(f"it has labels outside 0 to {classes - 1}")
        pixels = np.ascontiguousarray(np.concatenate(images))
        ids = [str(row) for row in range(len(pixels))]
        return Split(ids=ids, labels=np.concatenate(labels), images=pixels)


CIFAR10 = Cifar(
    name="cifar10",
    meta="batches.meta",
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test=("test_batch",),
    names_key="label_names",
    labels_key="labels",
)
CIFAR100 = Cifar(
    name="cifar100",
    meta="meta",
    train=("train",),
    test=("test",),
    names_key="fine_label_names",
    labels_key="fine_labels",
)
