"""Features computed elsewhere, as an `.npz` file."""

import hashlib
import math
import os
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.folders import class_name
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.errors import FecamError, first_line, some
from fecam_cli.limits import check_class_count, check_feature_dim
from fecam_cli.records import Source, digest

REQUIRED = ("X_train", "y_train", "X_test", "y_test")
OPTIONAL = ("class_names", "domain_train", "domain_test")
RECIPE = "np.savez(FILE, X_train=…, y_train=…, X_test=…, y_test=…)"

Split = tuple[Samples, NDArray[np.float32]]


def _check_shapes(path: Path, archive: zipfile.ZipFile) -> list[str]:
    """Judge the arrays by their headers, before any takes memory. Returns their names."""
    present = [name for name in REQUIRED + OPTIONAL if f"{name}.npy" in archive.namelist()]
    if missing := [name for name in REQUIRED if name not in present]:
        raise FecamError(f"{path} lacks {some(missing)}: write it with {RECIPE}")
    shapes, size = {}, 0
    for name in present:
        with archive.open(f"{name}.npy") as member:
            old = np.lib.format.read_magic(member) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            shapes[name], _, dtype = read(member)
        if dtype.kind not in ("biuf" if name.startswith("X") else "biufUS"):
            remedy = "numbers" if name.startswith("X") else "numbers or strings (.astype(str))"
            raise FecamError(f"{name} in {path} has the type {dtype}: save it as plain {remedy}")
        size += math.prod(shapes[name]) * dtype.itemsize

    for split in ("train", "test"):
        shape = shapes[f"X_{split}"]
        if len(shape) != 2 or 0 in shape:
            raise FecamError(
                f"X_{split} in {path} has the shape {shape}: save it as (samples, features), "
                "with at least one of each"
            )
        check_feature_dim(shape[1], path)
        for name in (f"y_{split}", f"domain_{split}"):
            if shapes.get(name, shape[:1]) not in (shape[:1], (shape[0], 1)):
                raise FecamError(
                    f"{name} in {path} has the shape {shapes[name]}, but X_{split} has "
                    f"{shape[0]:,} rows: give one value for each row"
                )
    if shapes["X_train"][1] != shapes["X_test"][1]:
        raise FecamError(
            f"X_train in {path} has width {shapes['X_train'][1]} and X_test has width "
            f"{shapes['X_test'][1]}: compute both with the same network"
        )
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise FecamError(
            f"{path} unpacks to {size / 1e9:,.0f} GB, more than this machine's memory: "
            "save the features as float16, or import them on a larger machine"
        )
    return present


def _load(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise FecamError(f"there is no file {path}: give the path of an .npz written by {RECIPE}")
    try:
        with zipfile.ZipFile(path) as archive:
            names = _check_shapes(path, archive)
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name] for name in names}
    except FecamError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise FecamError(
            f"{path} is damaged or is not an .npz file ({first_line(error)}): "
            f"write it with {RECIPE}"
        ) from error


def _plain(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Labels as whole numbers or as text."""
    values = values.reshape(-1)
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**53).all() or (values % 1).any():
            raise FecamError(f"{name} has values that are not whole numbers: give class labels")
        return values.astype(np.int64)
    if values.dtype.kind in "US":
        distinct, places = np.unique(values, return_inverse=True)
        texts = [class_name(os.fsdecode(value)) for value in distinct.tolist()]
        return np.array(texts)[places]
    return values.astype(np.int64 if int(values.max(initial=0)) < 2**63 else object)


def _numbered(arrays: dict[str, NDArray[Any]], prefix: str) -> tuple[list[Any], dict[str, Indices]]:
    """The distinct values of both splits in order, and each row's position among them."""
    splits = [split for split in ("train", "test") if f"{prefix}_{split}" in arrays]
    columns = [_plain(arrays[f"{prefix}_{split}"], f"{prefix}_{split}") for split in splits]
    if not columns:
        return [], {}
    if len({column.dtype.kind == "U" for column in columns}) > 1:
        raise FecamError(f"only one of {prefix}_train and {prefix}_test is text: make them alike")
    distinct = np.unique(np.concatenate(columns))
    positions = [np.searchsorted(distinct, column) for column in columns]
    return distinct.tolist(), dict(zip(splits, positions, strict=True))


def _class_names(labels: list[Any], given: NDArray[Any] | None) -> list[str]:
    if given is None or isinstance(labels[0], str):
        return [str(label) for label in labels]
    names = [str(name) for name in _plain(given, "class_names").tolist()]
    if labels[0] >= 0 and labels[-1] < len(names):
        names = [names[label] for label in labels]
    elif len(names) != len(labels):
        raise FecamError(
            f"class_names has {len(names)} names, but there are {len(labels)} labels, from "
            f"{labels[0]} to {labels[-1]}: give one name for each"
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FecamError(f"class_names repeats {some(repeated)}: give each class its own name")
    return names


def read_npz(path: Path) -> tuple[Source, dict[str, Split]]:
    """What the file is, and the samples and features of each split."""
    arrays = _load(path)
    values, labels = _numbered(arrays, "y")
    check_class_count(len(values), path)
    names = _class_names(values, arrays.get("class_names"))
    domain_values, domains = _numbered(arrays, "domain")
    features = {}
    for split in ("train", "test"):
        with np.errstate(over="ignore"):
            features[split] = arrays.pop(f"X_{split}").astype(np.float32, copy=False)
        finite = np.isfinite(features[split].min(axis=1)) & np.isfinite(features[split].max(axis=1))
        if len(bad := np.flatnonzero(~finite)):
            raise FecamError(
                f"X_{split} in {path} has NaN or infinite values in {len(bad):,} of its rows, "
                f"first in row {bad[0]} (class '{names[labels[split][bad[0]]]}'): "
                "mend or remove those rows"
            )
    domain_names = [str(value) for value in domain_values]
    columns = [*features.values(), *labels.values(), *domains.values()]
    sums = [hashlib.sha256(np.ascontiguousarray(column).data).hexdigest() for column in columns]
    source = Source(
        dataset=path.name,
        file=str(path.resolve()),
        samples=digest(names, domain_names, sums),
        width=features["train"].shape[1],
        non_negative=all(each.min() >= 0 for each in features.values()),
        label_type="str" if "class_names" in arrays else type(values[0]).__name__,
    )

    def samples(split: str) -> Samples:
        count = len(labels[split])
        return Samples(
            class_names=names,
            domain_names=domain_names,
            ids=np.arange(count).astype(f"S{len(str(count))}"),
            labels=labels[split],
            domains=domains.get(split),
        )

    return source, {split: (samples(split), features[split]) for split in features}
