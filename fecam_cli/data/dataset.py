"""From a reader's samples to a data set: numbered classes and domains, and a test split."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fecam_cli.data.samples import Sample, Samples, file_signature
from fecam_cli.data.splits import SPLITS
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.limits import check_class_count
from fecam_cli.records import digest
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_TEST_FRACTION = 0.2
HIDDEN = {"-1", "0", "?", "unknown"}  # what competitions write in place of their test labels


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str  # a built-in data set's name, else the name of the folder or file
    builtin: bool = False
    reader: str = ""  # completes "read as …"
    settings: Settings  # those of the data that had an effect, with their defaults filled in
    train: Samples
    test: Samples
    val: Samples | None = None  # for choosing settings, where there is a test split besides

    @cached_property
    def splits(self) -> dict[str, Samples]:
        """The splits as a feature store has them: signed, with the training rows by class."""

        def signed(split: Samples) -> Samples:
            signatures = np.fromiter(map(file_signature, split.images_of()), np.uint64)
            return replace(split, file_signatures=signatures)

        train = self.train.take(self.train.grouped())
        splits = {"train": train, "test": self.test, "val": self.val}
        return {name: signed(split) for name, split in splits.items() if split}

    def _digest(self, *splits: str) -> str:
        sums = [
            hashlib.sha256(column.tobytes()).hexdigest()
            for split in map(self.splits.__getitem__, splits)
            for column in (split.ids, split.labels, split.domains, split.file_signatures)
            if column is not None
        ]
        return digest(self.train.class_names, self.train.domain_names, sums)

    @cached_property
    def digest(self) -> str:
        """An identity that changes when any training or test image, label or split does."""
        return self._digest("train", "test")

    @cached_property
    def val_digest(self) -> str | None:
        return self._digest("val") if self.val else None

    def describe(self) -> str:
        fraction, domains = self.settings.test_fraction, self.train.domain_names
        return (
            f"{self.name}, read as {self.reader}: {counted(len(self.train.class_names), 'class')}"
            + f" in {counted(len(domains), 'domain')}" * bool(domains)
            + f", with {len(self.train):,} training"
            + (f", {len(self.val):,} validation" if self.val else "")
            + f" and {len(self.test):,} test images"
            + (f" ({fraction:.0%} held out)" if fraction else "")
        )


def natural_order(names: Iterable[str]) -> list[str]:
    """The names sorted with runs of digits as numbers: s2 comes before s11."""
    from natsort import natsorted

    return natsorted(sorted(names))


def label_order(names: Iterable[str]) -> list[str]:
    """The names in text order, as the field numbers classes, or by value if all are integers."""
    ordered = sorted(names)
    if all(re.fullmatch(r"-?[0-9]+", name) for name in ordered):
        ordered.sort(key=int)
    return ordered


def split_samples(name: object, samples: Sequence[Sample]) -> list[list[Sample]]:
    """The labelled training, test and validation samples. With no test split, val is that."""
    train, test, val = ([s for s in samples if s.split == k and s.label] for k in SPLITS)
    if unlabelled := len(samples) - len(train) - len(test) - len(val):
        log.warning("leaving out %s of %s with no label", counted(unlabelled, "image"), name)
    placeholders = {s.label for s in test}
    if train and len(placeholders) == 1 and placeholders <= HIDDEN - {s.label for s in train}:
        log.warning(
            "the test labels of %s are all %s, so it has no test split", name, some(placeholders)
        )
        test = []
    return [train, test, val] if test else [train, val, []]


def hold_out(samples: Sequence[Sample], fraction: float, seed: int) -> list[Sample]:
    """The samples, with a part of each class and domain moved to the test split.

    A group of two or more has samples on both sides. Samples are ranked by a hash of the seed and
    their id, so that a group's split depends on neither the other groups, their order nor NumPy.
    """
    groups, marked = defaultdict(list), list(samples)
    for row, sample in enumerate(samples):
        groups[sample.label, sample.domain].append(row)
    for rows in groups.values():
        rows.sort(key=lambda row: hashlib.sha256(f"{seed}/{samples[row].id}".encode()).digest())
        for row in rows[: min(max(round(fraction * len(rows)), 1), len(rows) - 1)]:
            marked[row] = samples[row]._replace(split="test")
    return marked


def assemble(
    name: str,
    samples: Sequence[Sample],
    settings: Settings,
    order: Callable[[Iterable[str]], list[str]] = label_order,
) -> Dataset:
    """Number the classes by name over both splits, and hold out a test split if there is none."""
    train, test, val = split_samples(name, samples)
    if not train:
        raise FecamError(f"{name} has no training images: check that it is complete")
    numbers = {sample.label: sample.number for sample in train + test}
    classes = sorted(order(numbers), key=lambda name: numbers[name] or 0)
    val = [sample for sample in val if sample.label in numbers]
    check_class_count(len(classes), name)
    if len(classes) == 1:
        log.warning("%s has just one class, '%s': check where its labels are", name, *classes)
    used = replace(settings.only("data"), test_fraction=None, split_seed=None)
    if not test:
        fraction = settings.test_fraction or DEFAULT_TEST_FRACTION
        seed = settings.seed_or_default if settings.split_seed is None else settings.split_seed
        train, test, _ = split_samples(name, hold_out(train, fraction, seed))
        used = replace(used, test_fraction=fraction, split_seed=seed)
    if not test:
        raise FecamError(f"{name} has no images to test on: give each class at least two")
    learned, tested = ({s.domain for s in split if s.domain} for split in (train, test))
    domains = natural_order(learned) + natural_order(tested - learned) if learned | tested else []
    return Dataset(
        name=name,
        settings=used,
        train=Samples.of(train, classes, domains),
        test=Samples.of(test, classes, domains),
        val=replace(Samples.of(val, classes), domain_names=domains) if val else None,
    )
