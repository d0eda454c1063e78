"""From a reader's samples to a data set: numbered classes and domains, and a test split."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fecam_cli.data.folders import PLACEHOLDER_LABELS
from fecam_cli.data.samples import Sample, Samples, file_signature
from fecam_cli.data.splits import SPLITS
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.limits import check_class_count
from fecam_cli.records import digest
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_TEST_FRACTION = 0.2


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A data set's splits, which share one numbering of classes and domains."""

    name: str  # a built-in data set's name, else the name of the folder or file
    builtin: bool = False
    reader: str = ""  # completes "read as …"
    settings: Settings  # those of the data that had an effect, with their defaults filled in
    train: Samples
    test: Samples
    val: Samples | None = None  # for choosing settings, where there is a test split besides

    @cached_property
    def splits(self) -> dict[str, Samples]:
        """The splits as a feature store has them: with file signatures, and training by class."""

        def with_signatures(split: Samples) -> Samples:
            signatures = np.fromiter(map(file_signature, split.images_of()), np.uint64)
            return replace(split, file_signatures=signatures)

        train = self.train.take(self.train.grouped())
        splits = {"train": train, "test": self.test, "val": self.val}
        return {name: with_signatures(split) for name, split in splits.items() if split}

    def _digest(self, *split_names: str) -> str:
        """Return a digest of the ids, labels, domains and file signatures of these splits."""
        sums = []
        for name in split_names:
            split = self.splits[name]
            for column in (split.ids, split.labels, split.domains, split.file_signatures):
                if column is not None:
                    sums.append(hashlib.sha256(column.tobytes()).hexdigest())
        return digest(self.train.class_names, self.train.domain_names, sums)

    @cached_property
    def digest(self) -> str:
        """An identity that changes when any training or test image, label or split does."""
        return self._digest("train", "test")

    @cached_property
    def val_digest(self) -> str | None:
        """The identity of the validation split, if there is one."""
        return self._digest("val") if self.val else None

    def describe(self) -> str:
        """Return a line that says how the data was read, and how much of it there is."""
        classes = counted(len(self.train.class_names), "class")
        text = f"{self.name}, read as {self.reader}: {classes}"
        if self.train.domain_names:
            text += f" in {counted(len(self.train.domain_names), 'domain')}"
        text += f", with {len(self.train):,} training"
        if self.val:
            text += f", {len(self.val):,} validation"
        text += f" and {len(self.test):,} test images"
        if self.settings.test_fraction:
            text += f" ({self.settings.test_fraction:.0%} held out)"
        return text


def natural_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted with runs of digits as numbers: s2 comes before s11."""
    from natsort import natsorted

    return natsorted(sorted(names))


def label_order(names: Iterable[str]) -> list[str]:
    """Return the names in text order, as the field numbers classes, or integers by value."""
    ordered = sorted(names)
    if all(re.fullmatch(r"-?[0-9]+", name) for name in ordered):
        ordered.sort(key=int)
    return ordered


def split_samples(name: object, samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the labelled training, test and validation samples of the data called `name`.

    Where there is no test split, the validation samples take its place.
    """
    train, test, val = ([s for s in samples if s.split == k and s.label] for k in SPLITS)
    if unlabelled := len(samples) - len(train) - len(test) - len(val):
        log.warning("leaving out %s of %s with no label", counted(unlabelled, "image"), name)
    test_labels = {s.label for s in test}
    placeholders = PLACEHOLDER_LABELS - {s.label for s in train}
    if train and len(test_labels) == 1 and test_labels <= placeholders:
        log.warning(
            "the test labels of %s are all %s, so it has no test split", name, some(test_labels)
        )
        test = []
    return [train, test, val] if test else [train, val, []]


def hold_out_test_split(samples: Sequence[Sample], fraction: float, seed: int) -> list[Sample]:
    """Return the samples, with a part of each class and domain moved to the test split.

    A group of two or more has samples on both sides. Samples are ranked by a hash of the seed and
    their id, so that a group's split depends on neither the other groups, their order nor NumPy.
    """
    groups, marked = defaultdict(list), list(samples)
    for row, sample in enumerate(samples):
        groups[sample.label, sample.domain].append(row)
    for rows in groups.values():
        rows.sort(key=lambda row: hashlib.sha256(f"{seed}/{samples[row].id}".encode()).digest())
        wanted = max(1, round(fraction * len(rows)))
        for row in rows[: min(wanted, len(rows) - 1)]:
            marked[row] = samples[row]._replace(split="test")
    return marked


def assemble(
    name: str,
    samples: Sequence[Sample],
    settings: Settings,
    order: Callable[[Iterable[str]], list[str]] = label_order,
) -> Dataset:
    """Make a data set of samples: number its classes, and hold out a test split if need be.

    Classes keep any numbers that the data gives them. Otherwise `order` sorts their names.
    """
    train, test, val = split_samples(name, samples)
    if not train:
        raise FecamError(f"{name} has no training images", "check that it is complete")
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
        train, test, _ = split_samples(name, hold_out_test_split(train, fraction, seed))
        used = replace(used, test_fraction=fraction, split_seed=seed)
    if not test:
        raise FecamError(f"{name} has no images to test on", "give each class at least two")
    train_domains = {s.domain for s in train if s.domain}
    test_only_domains = {s.domain for s in test if s.domain} - train_domains
    domains = []
    if train_domains or test_only_domains:  # otherwise natsort need not be imported
        domains = natural_order(train_domains) + natural_order(test_only_domains)
    return Dataset(
        name=name,
        settings=used,
        train=Samples.of(train, classes, domains),
        test=Samples.of(test, classes, domains),
        val=replace(Samples.of(val, classes), domain_names=domains) if val else None,
    )
