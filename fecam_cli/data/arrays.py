"""Features computed elsewhere: from arrays called X_train, y_train and so on, to samples."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.folders import class_name
from fecam_cli.data.samples import Indices, Samples
from fecam_cli.data.splits import SPLITS
from fecam_cli.errors import FecamError, some
from fecam_cli.limits import check_class_count, check_feature_dim
from fecam_cli.records import Source, digest

REQUIRED = ("X_train", "y_train", "X_test", "y_test")
RECIPE = "np.savez(FILE, X_train=…, y_train=…, X_test=…, y_test=…)"

Split = tuple[Samples, NDArray[np.float32]]


class Stored(NamedTuple):
    """An array that can be judged before it takes any memory."""

    origin: str  # such as "X_train in features.npz"
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]


class Imported(NamedTuple):
    source: Source
    splits: dict[str, Split]
    val_digest: str | None


def _check_shapes(arrays: Mapping[str, Stored], place: str) -> None:
    required = [*REQUIRED, *["X_val", "y_val"] * ("X_val" in arrays or "y_val" in arrays)]
    if missing := [name for name in required if name not in arrays]:
        raise FecamError(
            f"{place} lacks {some(missing)}: name the features and the labels of each split, as "
            f"in X_train.npy and y_train.npy, or write one file with {RECIPE}"
        )
    for name, each in arrays.items():
        if each.dtype.kind not in ("biuf" if name.startswith("X") else "biufUS"):
            remedy = "numbers" if name.startswith("X") else "numbers or strings (.astype(str))"
            raise FecamError(f"{each.origin} has the type {each.dtype}: save it as plain {remedy}")
    for split in (split for split in SPLITS if f"X_{split}" in arrays):
        x, train = arrays[f"X_{split}"], arrays["X_train"]
        if len(x.shape) < 2 or 0 in x.shape or math.prod(x.shape[2:]) > 1:
            raise FecamError(
                f"{x.origin} has the shape {x.shape}: save it as (samples, features), "
                "with at least one of each"
            )
        check_feature_dim(x.shape[1], place)
        for each in filter(None, map(arrays.get, (f"y_{split}", f"domain_{split}"))):
            if each.shape not in (x.shape[:1], (x.shape[0], 1)):
                raise FecamError(
                    f"{each.origin} has the shape {each.shape}, but {x.origin} has "
                    f"{x.shape[0]:,} rows: give one value for each row"
                )
        if x.shape[1] != train.shape[1]:
            raise FecamError(
                f"{train.origin} has width {train.shape[1]} and {x.origin} has width "
                f"{x.shape[1]}: compute both with the same network"
            )
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays.values())
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise FecamError(
            f"{place} unpacks to {size / 1e9:,.0f} GB, more than this machine's memory: "
            "save the features as float16, or import them on a larger machine"
        )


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
    """The distinct training and test values in order, and each row's position among them, or -1."""
    names = {split: name for split in SPLITS if (name := f"{prefix}_{split}") in arrays}
    columns = {split: _plain(arrays[name], name) for split, name in names.items()}
    if not columns.keys() - {"val"}:
        return [], {}
    if len({column.dtype.kind == "U" for column in columns.values()}) > 1:
        raise FecamError(f"only some of {some(names.values())} are text: make them alike")
    distinct = np.unique(np.concatenate([v for split, v in columns.items() if split != "val"]))
    return distinct.tolist(), {
        split: np.where(np.isin(column, distinct), np.searchsorted(distinct, column), -1)
        for split, column in columns.items()
    }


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


def _finite(stored: Stored, labels: Indices, names: list[str]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        features = stored.load().astype(np.float32, copy=False).reshape(stored.shape[:2])
    finite = np.isfinite(features.min(axis=1)) & np.isfinite(features.max(axis=1))
    if len(bad := np.flatnonzero(~finite)):
        raise FecamError(
            f"{stored.origin} has NaN or infinite values in {len(bad):,} of its rows, "
            f"first in row {bad[0]} (class '{names[labels[bad[0]]]}'): mend or remove those rows"
        )
    return features


def to_splits(stored: Mapping[str, Stored], name: str, place: str) -> Imported:
    """The samples and features of each split. `place` is where the arrays lie, for messages."""
    _check_shapes(stored, place)
    arrays = {key: each.load() for key, each in stored.items() if not key.startswith("X")}
    values, labels = _numbered(arrays, "y")
    check_class_count(len(values), place)
    names = _class_names(values, arrays.get("class_names"))
    domain_values, domains = _numbered(arrays, "domain")
    domains.pop("val", None)
    domain_names = [str(value) for value in domain_values]
    features = {split: _finite(stored[f"X_{split}"], own, names) for split, own in labels.items()}

    def identity(*splits: str) -> str:
        columns = [table[k] for table in (features, labels, domains) for k in splits if k in table]
        sums = [hashlib.sha256(np.ascontiguousarray(column).data).hexdigest() for column in columns]
        return digest(names, domain_names, sums)

    def split_of(split: str) -> Split:
        count, known = len(labels[split]), labels[split] >= 0
        samples = Samples(
            class_names=names,
            domain_names=domain_names,
            ids=np.arange(count).astype(f"S{len(str(count))}"),
            labels=labels[split],
            domains=domains.get(split),
        )
        return samples.take(known), features[split] if known.all() else features[split][known]

    source = Source(
        dataset=name,
        samples=identity("train", "test"),
        width=features["train"].shape[1],
        non_negative=all(features[split].min() >= 0 for split in ("train", "test")),
        label_type="str" if "class_names" in arrays else type(values[0]).__name__,
    )
    splits = {split: split_of(split) for split in features}
    return Imported(source, splits, identity("val") if "val" in splits else None)
