"""Features computed elsewhere: from arrays called X_train, y_train and so on, to samples."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.copies import digests_of_rows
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
    """An array in a file, whose shape and type can be checked before it is loaded."""

    origin: str  # such as "X_train in features.npz"
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], NDArray[Any]]


class Imported(NamedTuple):
    """The splits that were read from arrays, and the record of where they came from."""

    source: Source
    splits: dict[str, Split]
    val_digest: str | None


def _check_names_and_types(arrays: Mapping[str, Stored], place: str) -> None:
    """Refuse a set of arrays that lacks one, or has one of a type that cannot be used."""
    required = list(REQUIRED)
    if "X_val" in arrays or "y_val" in arrays:
        required += ["X_val", "y_val"]
    if missing := [name for name in required if name not in arrays]:
        raise FecamError(
            f"{place} lacks {some(missing)}",
            "name the features and the labels of each split, as in X_train.npy and y_train.npy, "
            f"or write one file with {RECIPE}",
        )
    for name, each in arrays.items():
        if name.startswith("X"):
            kinds, wanted = "biuf", "numbers"
        else:
            kinds = "biufUS"
            wanted = "numbers or strings (.astype(str))"
        if each.dtype.kind not in kinds:
            raise FecamError(
                f"{each.origin} has the type {each.dtype}", f"save it as plain {wanted}"
            )


def _check_shapes(arrays: Mapping[str, Stored], split: str, place: str) -> None:
    """Refuse a split whose arrays do not fit each other, or the training features."""
    x, train = arrays[f"X_{split}"], arrays["X_train"]
    if len(x.shape) < 2 or 0 in x.shape or math.prod(x.shape[2:]) > 1:
        raise FecamError(
            f"{x.origin} has the shape {x.shape}",
            "save it as (samples, features), with at least one of each",
        )
    rows, width = x.shape[:2]
    check_feature_dim(width, place)
    for name in (f"y_{split}", f"domain_{split}"):
        column = arrays.get(name)
        if column and column.shape not in ((rows,), (rows, 1)):
            raise FecamError(
                f"{column.origin} has the shape {column.shape}, but {x.origin} has {rows:,} rows",
                "give one value for each row",
            )
    if width != train.shape[1]:
        raise FecamError(
            f"{train.origin} has width {train.shape[1]} and {x.origin} has width {width}",
            "compute both with the same network",
        )


def _check_memory(arrays: Mapping[str, Stored], place: str) -> None:
    """Refuse arrays that are larger than the machine's memory, where the system says its size."""
    size = sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays.values())
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise FecamError(
            f"{place} unpacks to {size / 1000000000.0:,.0f} GB, more than this machine's memory",
            "save the features as float16, or import them on a larger machine",
        )


def _as_labels(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return an array as a flat one of whole numbers or of text. Errors give its `name`."""
    values = values.reshape(-1)
    if values.dtype.kind == "f":
        if not (np.abs(values) < 2**53).all() or (values % 1).any():
            raise FecamError(f"{name} has values that are not whole numbers", "give class labels")
        return values.astype(np.int64)
    if values.dtype.kind in "US":
        distinct, places = np.unique(values, return_inverse=True)
        texts = [class_name(os.fsdecode(value)) for value in distinct.tolist()]
        return np.array(texts)[places]
    return values.astype(np.int64 if int(values.max(initial=0)) < 2**63 else object)


def _number_values(
    arrays: dict[str, NDArray[Any]], prefix: str
) -> tuple[list[Any], dict[str, Indices]]:
    """Number the labels (`prefix` "y") or the domains ("domain") over all splits.

    Return the sorted distinct values of the training and test splits, and for each split the
    position of each row's value among them. A value that only the validation split has gets -1.
    """
    names = {split: f"{prefix}_{split}" for split in SPLITS if f"{prefix}_{split}" in arrays}
    columns = {split: _as_labels(arrays[name], name) for split, name in names.items()}
    train_and_test = [column for split, column in columns.items() if split != "val"]
    if not train_and_test:
        return [], {}
    if len({column.dtype.kind == "U" for column in columns.values()}) > 1:
        raise FecamError(f"only some of {some(names.values())} are text", "make them alike")
    distinct = np.unique(np.concatenate(train_and_test))
    positions = {
        split: np.where(np.isin(column, distinct), np.searchsorted(distinct, column), -1)
        for split, column in columns.items()
    }
    return distinct.tolist(), positions


def _class_names(labels: list[Any], given: NDArray[Any] | None) -> list[str]:
    """Return the name of each sorted label: from the array `class_names`, if one is `given`."""
    if given is None or isinstance(labels[0], str):
        return [str(label) for label in labels]
    names = [str(name) for name in _as_labels(given, "class_names").tolist()]
    if labels[0] >= 0 and labels[-1] < len(names):
        names = [names[label] for label in labels]
    elif len(names) != len(labels):
        raise FecamError(
            f"class_names has {len(names)} names, but there are {len(labels)} labels, from "
            f"{labels[0]} to {labels[-1]}",
            "give one name for each",
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FecamError(f"class_names repeats {some(repeated)}", "give each class its own name")
    return names


def _load_finite(stored: Stored, labels: Indices, names: list[str]) -> NDArray[np.float32]:
    """Load features as float32 (samples, width), and refuse any NaN or infinite value."""
    with np.errstate(over="ignore"):
        features = stored.load().astype(np.float32, copy=False).reshape(stored.shape[:2])
    finite = np.isfinite(features.min(axis=1)) & np.isfinite(features.max(axis=1))
    bad = np.flatnonzero(~finite)
    if len(bad):
        raise FecamError(
            f"{stored.origin} has NaN or infinite values in {len(bad):,} of its rows, first in "
            f"row {bad[0]} (class '{names[labels[bad[0]]]}')",
            "mend or remove those rows",
        )
    return features


def to_splits(stored: Mapping[str, Stored], name: str, place: str) -> Imported:
    """Check and load the arrays of a data set called `name`. Errors say they are in `place`."""
    _check_names_and_types(stored, place)
    for split in SPLITS:
        if f"X_{split}" in stored:
            _check_shapes(stored, split, place)
    _check_memory(stored, place)
    arrays = {key: each.load() for key, each in stored.items() if not key.startswith("X")}
    values, labels = _number_values(arrays, "y")
    check_class_count(len(values), place)
    names = _class_names(values, arrays.get("class_names"))
    domain_values, domains = _number_values(arrays, "domain")
    domains.pop("val", None)
    domain_names = [str(value) for value in domain_values]
    features = {
        split: _load_finite(stored[f"X_{split}"], own, names) for split, own in labels.items()
    }

    def identity(*splits: str) -> str:
        """Return a digest of the features, labels and domains of these splits."""
        columns = [table[k] for table in (features, labels, domains) for k in splits if k in table]
        sums = [hashlib.sha256(np.ascontiguousarray(column).data).hexdigest() for column in columns]
        return digest(names, domain_names, sums)

    def split_of(split: str) -> Split:
        """Return a split's samples and features, without the rows of unknown classes."""
        count, known = len(labels[split]), labels[split] >= 0
        samples = Samples(
            class_names=names,
            domain_names=domain_names,
            ids=np.arange(count).astype(f"S{len(str(count))}"),
            labels=labels[split],
            domains=domains.get(split),
            row_digests=digests_of_rows(features[split]),
        )
        if known.all():  # which spares a copy of the features
            return samples, features[split]
        return samples.take(known), features[split][known]

    source = Source(
        dataset=name,
        samples=identity("train", "test"),
        width=features["train"].shape[1],
        non_negative=all(features[split].min() >= 0 for split in ("train", "test")),
        label_type="str" if "class_names" in arrays else type(values[0]).__name__,
    )
    splits = {split: split_of(split) for split in features}
    return Imported(source, splits, identity("val") if "val" in splits else None)
