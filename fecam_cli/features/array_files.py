"""Files of features from NumPy, torch and safetensors, and what each array in them is for."""

import logging
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.arrays import RECIPE, REQUIRED, Imported, Stored, to_splits
from fecam_cli.data.folders import walk
from fecam_cli.data.pickles import to_array
from fecam_cli.data.splits import SPLITS, split_named, words
from fecam_cli.errors import FecamError, first_line, some

log = logging.getLogger(__name__)

TENSOR_SUFFIXES = (".pt", ".pth", ".safetensors")
SUFFIXES = (".npz", ".npy", *TENSOR_SUFFIXES)
CLASS_NAMES = (
    {"classes"},
    {"classnames"},
    *({word, "names"} for word in ("class", "label", "target")),
)
KINDS = {  # the words in the name of each other kind of array
    "domain": ("domain", "domains"),
    "y": ("y", "label", "labels", "target", "targets"),
    "X": ("x", "feat", "feats", "feature", "features", "embedding", "embeddings", "emb", "embs"),
}
PLAIN_NAMES = {
    "class_names",
    *(f"{kind}_{split}" for kind in ("X", "y", "domain") for split in SPLITS),
}


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn the errors of reading a damaged NumPy file into one message."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        kind = ".npy" if path.suffix == ".npy" else ".npz"
        raise FecamError(
            f"{path} is damaged or is not an {kind} file ({first_line(error)})",
            f"write it with {RECIPE}",
        ) from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Read the shape and the type at the start of an .npy file."""
    old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _numpy_arrays(path: Path) -> dict[str, Stored]:
    """List the arrays of an .npz or .npy file by key, without loading them."""

    def load(key: str) -> NDArray[Any]:
        with _explained(path), path.open("rb") as file:
            return np.load(file)[key] if key else np.load(file)

    with _explained(path), path.open("rb") as file:
        if path.suffix == ".npy":
            return {"": Stored(str(path), *_header(file), partial(load, ""))}
        archive = zipfile.ZipFile(file)
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return {
            key: Stored(
                f"{key} in {path}", *_header(archive.open(f"{key}.npy")), partial(load, key)
            )
            for key in keys
        }


def _torch_arrays(path: Path) -> dict[str, Stored]:
    """Read the arrays of a torch or safetensors file, by key."""
    import torch

    from fecam_cli.features.torch_files import read_values

    found = {}
    for key, value in read_values(path).items():
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # it is no array
            array = to_array(value)
            if array.ndim:
                origin = f"{key} in {path}" if key else str(path)
                found[key] = Stored(origin, array.shape, array.dtype, array.view)
    return found


def _kind(name: str) -> str | None:
    """Return what a name says that an array holds: X, y, domain, class_names, or nothing."""
    own = {re.sub("^(train|test|val)|(train|test|val)$", "", word) for word in words(name)}
    if own - {""} in CLASS_NAMES:
        return "class_names"
    if own & {"names", "paths", "ids"}:
        return None
    return next((kind for kind, names in KINDS.items() if own.intersection(names)), None)


def _role(key: str, array: Stored, names: Sequence[str]) -> str | None:
    """Guess an array's plain name, as X_train: by its key, its file's `names`, or its shape."""
    kind = _kind(key) if key else _kind(names[0])
    if not kind and not words(key.rpartition(".")[2].removeprefix("arr_")):  # as in a saved tuple
        kind = "X" if array.shape[1:] > (1,) else "y"
    split = next(filter(None, map(split_named, (key, *names))), None)
    if kind == "class_names":
        return kind
    return f"{kind}_{split}" if kind and split else None


def _files(paths: Sequence[Path]) -> list[Path]:
    """Return the named files, and the files of arrays in the named folders."""
    files = []
    for path in paths:
        inner = [f for _, found in walk(path, 1) for f in found.others if f.suffix in SUFFIXES]
        if not (inner or path.is_file()):
            raise FecamError(
                f"there is no file of arrays at {path}",
                f"name {', '.join(SUFFIXES)} files, such as one written by {RECIPE}",
            )
        files += inner or [path]
    return list(dict.fromkeys(files))


def _by_role(files: Sequence[Path], root: Path) -> dict[str, Stored]:
    """Return the files' arrays by plain name. Names that are given win over guessed ones."""
    plain: dict[str, list[Stored]] = defaultdict(list)
    guessed: dict[str, list[Stored]] = defaultdict(list)
    for file in files:
        read = _torch_arrays if file.suffix in TENSOR_SUFFIXES else _numpy_arrays
        names = [""]  # only among several files do their names and folders say anything
        if len(files) > 1:
            names = [file.stem, *file.resolve().relative_to(root).parent.parts]
        for key, array in read(file).items():
            name = key or file.stem
            if name in PLAIN_NAMES:
                plain[name].append(array)
            else:
                guessed[_role(key, array, names) or ""].append(array)
    wanted = {*REQUIRED, "X_val", "y_val"} if "X_train" in plain else PLAIN_NAMES
    roles = {role: guessed.pop(role) for role in sorted(wanted - plain.keys()) if role in guessed}
    unused = [each.origin for arrays in guessed.values() for each in arrays]
    if unused:
        log.warning("leaving out %s, as nothing says what that is for", some(unused))
    roles |= plain
    for role, (first, *others) in roles.items():
        if role == "class_names":  # each split's file may have a copy
            others = [each for each in others if not np.array_equal(first.load(), each.load())]
        if others:
            raise FecamError(
                f"{first.origin} and {others[0].origin} could both be {role}",
                f"call the right one {role}, or leave the other out",
            )
    return {role: found[0] for role, found in roles.items()}


def read_features(paths: Sequence[Path]) -> Imported:
    """Read the features and labels in these files, or in the files of these folders."""
    files = _files(paths)
    absolute = [str(file.resolve()) for file in files]
    first, *others = absolute
    root = Path(os.path.commonpath(absolute))
    arrays = _by_role(files, root)
    if "X_test" not in arrays and "X_val" in arrays:
        log.info("testing on the validation split, as there is no test split")
        arrays = {role.replace("_val", "_test"): array for role, array in arrays.items()}
    name = root.name if others else files[0].name
    place = root if len(paths) > 1 else paths[0]
    imported = to_splits(arrays, name, str(place))
    return imported._replace(source=replace(imported.source, file=first, other_files=others))
