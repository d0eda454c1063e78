"""CIFAR-10 and CIFAR-100 from their pickles, read without running anything that these name."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.builtin.base import Archive, Builtin
from fecam_cli.data.folders import LayoutError
from fecam_cli.data.pickles import InertUnpickler, to_array
from fecam_cli.data.samples import Pixels, Sample
from fecam_cli.errors import FecamError, first_line, some


class _ArrayUnpickler(InertUnpickler):
    """Reads arrays, lists and strings, and refuses a pickle that names anything else."""

    def find_class(self, module: str, name: str) -> Any:
        array_part = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if (module.startswith("numpy") and array_part) or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _integers(value: Any) -> NDArray[np.integer[Any]]:
    """Return an unpickled array or list as an array, which must be of integers."""
    array = to_array(value)
    if array.dtype.kind not in "iu":
        raise ValueError("it has an array of other things than integers")
    return array


def _pixels(data: Any) -> Pixels:
    """Return the (N, 32, 32, 3) images in N rows of three colour planes."""
    rows = _integers(data).astype(np.uint8, casting="safe", copy=False)
    return rows.reshape(len(rows), 3, 32, 32).transpose(0, 2, 3, 1)


@contextmanager
def _unpickled(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a CIFAR file's contents. Any error in using them is reported as the file's fault."""
    try:
        with path.open("rb") as file:
            contents = _ArrayUnpickler(file, encoding="latin1").load()
        yield {key.decode() if isinstance(key, bytes) else key: contents[key] for key in contents}
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise FecamError(
            f"cannot read {path} as a CIFAR file ({reason})",
            f"delete {path.parent} and download or unpack it again",
        ) from error


@dataclass(frozen=True, kw_only=True)
class _Edition:
    """The names of the files and keys of one edition."""

    meta: str
    train: tuple[str, ...]
    test: tuple[str, ...]
    names_key: str
    labels_key: str

    @property
    def _files(self) -> tuple[str, ...]:
        return (self.meta, *self.train, *self.test)

    def matches(self, root: Path) -> bool:
        """Return whether the folder has at least two of this edition's files."""
        return sum((root / name).is_file() for name in self._files) >= 2

    def class_names(self, root: Path, _: Iterable[str] = ()) -> list[str]:
        """Return the class names in the order of their labels."""
        with _unpickled(root / self.meta) as meta:
            return [n.decode() if isinstance(n, bytes) else str(n) for n in meta[self.names_key]]

    def read(self, root: Path) -> list[Sample]:
        """Return all samples, with their row numbers as ids."""
        if missing := [name for name in self._files if not (root / name).is_file()]:
            raise LayoutError(f"{root} lacks {some(missing)}", "unpack it again")
        names, samples = self.class_names(root), []
        for split, files in (("train", self.train), ("test", self.test)):
            rows = [row for file in files for row in self._batch(root / file, names)]
            samples += [Sample(str(index), *row, split) for index, row in enumerate(rows)]
        return samples

    def _batch(self, file: Path, names: list[str]) -> list[tuple[Pixels, str]]:
        """Return the pixels and the class name of each image in one file."""
        with _unpickled(file) as batch:
            images = _pixels(batch["data"])
            labels = _integers(batch[self.labels_key])
            if labels.shape != (len(images),):
                raise ValueError("it does not have one label for each image")
            if not 0 <= labels.min() <= labels.max() < len(names):
                raise ValueError(f"it has labels outside 0 to {len(names) - 1}")
        return list(zip(np.ascontiguousarray(images), (names[k] for k in labels), strict=True))

    def builtin(self, classes: int, folder: str, md5: str) -> Builtin:
        """Return this edition as a built-in data set."""
        stem = f"cifar-{classes}-python"
        url = f"https://www.cs.toronto.edu/~kriz/{stem}.tar.gz"
        return Builtin(
            name=f"cifar{classes}",
            classes=classes,
            aliases=(folder, stem),
            layout=f"{', '.join(self._files)}, as files",
            read=self.read,
            order=self.class_names,
            matches=self.matches,
            archive=Archive(f"{stem}.tar.gz", folder, md5, url),
        )


CIFAR10 = _Edition(
    meta="batches.meta",
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test=("test_batch",),
    names_key="label_names",
    labels_key="labels",
).builtin(10, "cifar-10-batches-py", "c58f30108f718f92721af3b95e74349a")
CIFAR100 = _Edition(
    meta="meta",
    train=("train",),
    test=("test",),
    names_key="fine_label_names",
    labels_key="fine_labels",
).builtin(100, "cifar-100-python", "eb9058c3a382ffc7106e4002c42a8d85")
