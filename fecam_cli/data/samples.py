"""From named image files to a data set with numbered classes and domains."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fecam_cli.data.dataset import Dataset, Split
from fecam_cli.data.holdout import Holdout
from fecam_cli.errors import FecamError
from fecam_cli.limits import check_class_count


class Sample(NamedTuple):
    id: str
    path: Path
    label: str
    domain: str | None = None


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with runs of digits as numbers: s2 comes before s11."""

    def key(name: str) -> list[str | int]:
        return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", name))]

    return sorted(sorted(names), key=key)


def class_order(names: Iterable[str]) -> list[str]:
    """Text order, in which the field numbers its classes, unless every name is an integer."""
    ordered = sorted(names)
    if all(re.fullmatch(r"-?[0-9]+", name) for name in ordered):
        ordered.sort(key=int)
    return ordered


def assemble(
    name: str,
    train: Sequence[Sample],
    test: Sequence[Sample] | Holdout,
    order: Callable[[Iterable[str]], list[str]] = class_order,
) -> Dataset:
    """Number the classes by name over both splits. Given a `Holdout`, draw the test split."""
    if not train:
        raise FecamError(f"{name} has no training images: check that it is complete")
    class_names = {sample.label for sample in train}
    check_class_count(len(class_names), name)
    held_out = isinstance(test, Holdout)
    if isinstance(test, Holdout):
        is_test = test.draw([s.id for s in train], ((s.label, s.domain) for s in train))
        train, test = list(compress(train, ~is_test)), list(compress(train, is_test))
    if not test:
        raise FecamError(f"{name} has no images to test on: give each class at least two")
    classes = order(class_names | {sample.label for sample in test})
    check_class_count(len(classes), name)
    learned, tested = ({s.domain for s in samples if s.domain} for samples in (train, test))
    domains = natural_order(learned) + natural_order(tested - learned)
    return Dataset(
        name=name,
        class_names=classes,
        train=_split(train, classes, domains),
        test=_split(test, classes, domains),
        domain_names=domains,
        held_out=held_out,
    )


def _split(samples: Sequence[Sample], classes: list[str], domains: list[str]) -> Split:
    own_domains = [sample.domain for sample in samples if sample.domain]
    return Split(
        ids=[sample.id for sample in samples],
        labels=_positions([sample.label for sample in samples], classes),
        images=[sample.path for sample in samples],
        domains=_positions(own_domains, domains) if own_domains else None,
    )


def _positions(values: list[str], names: list[str]) -> NDArray[np.int64]:
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[value] for value in values], np.int64)
