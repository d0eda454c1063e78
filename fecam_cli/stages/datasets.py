"""From settings to a data set, in the same way for every stage that reads images."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.dataset import Dataset, Pixels, Split
from fecam_cli.data.protocol import Listing
from fecam_cli.data.stamps import stamps
from fecam_cli.records import digest
from fecam_cli.settings import Settings
from fecam_cli.store.features import FeatureStore, Indices, Samples
from fecam_cli.store.hdf5 import encode

log = logging.getLogger(__name__)

DEFAULT_DATASET = "digits"
DEFAULT_TEST_FRACTION = 0.2


def load_dataset(settings: Settings, download: bool = True) -> tuple[Dataset, Settings]:
    """The data set, and the data settings with their defaults filled in."""
    if settings.dataset is None:
        log.info("No --dataset is named: using scikit-learn's handwritten digits")
    name = settings.dataset or DEFAULT_DATASET
    fraction = settings.test_fraction or DEFAULT_TEST_FRACTION
    seed = settings.seed_or_default if settings.split_seed is None else settings.split_seed
    dataset = open_dataset(
        name,
        data_dir=Path(settings.data_dir) if settings.data_dir else None,
        test_fraction=fraction,
        split_seed=seed,
        by_domain=settings.scenario == "domain",
        download=download,
    )
    resolved = replace(settings.only("data"), dataset=name)
    if dataset.held_out:
        resolved = replace(resolved, test_fraction=fraction, split_seed=seed)
    return dataset, resolved


def listing(dataset: Dataset, split: Split) -> Listing:
    return Listing(
        class_names=dataset.class_names,
        domain_names=dataset.domain_names,
        ids=split.ids,
        labels=split.labels,
        domains=split.domains,
    )


@dataclass(frozen=True)
class Survey:
    """A data set's samples as a feature store orders them, and their identity."""

    dataset: Dataset
    settings: Settings

    @cached_property
    def _listed(self) -> dict[str, Samples]:
        return {
            name: Samples(
                ids=encode(split.ids),
                labels=split.labels,
                domains=split.domains,
                stamps=stamps(split),
            )
            for name, split in self.dataset.splits.items()
        }

    @cached_property
    def _order(self) -> Indices:
        return self._listed["train"].grouped()

    @cached_property
    def samples(self) -> dict[str, Samples]:
        return self._listed | {"train": self._listed["train"].take(self._order)}

    def image(self, row: int) -> Path | Pixels:
        """Rows are numbered through the training split and on through the test split."""
        train, test = self.dataset.train, self.dataset.test
        return train.images[self._order[row]] if row < len(train) else test.images[row - len(train)]

    @cached_property
    def digest(self) -> str:
        columns = [c for s in self.samples.values() for c in vars(s).values() if c is not None]
        sums = [hashlib.sha256(column.tobytes()).hexdigest() for column in columns]
        return digest(self.dataset.class_names, self.dataset.domain_names, sums)

    def changes_since(self, store: FeatureStore) -> str:
        def stamped(train: Samples, test: Samples) -> dict[tuple[bool, bytes], int]:
            return {
                (split is train, sample): stamp
                for split in (train, test)
                for sample, stamp in zip(split.ids, np.asarray(split.stamps).tolist(), strict=True)
            }

        then, now = stamped(store.train.samples(), store.test.samples()), stamped(**self.samples)
        skipped = {each.id.encode() for each in store.header.skipped}
        old, new = {key[1] for key in then} | skipped, {key[1] for key in now}
        counts = {
            "added": len(new - old),
            "removed": len(old - new),
            "changed": sum(now.get(key, stamp) != stamp for key, stamp in then.items()),
        }
        found = [f"{count:,} {what}" for what, count in counts.items() if count]
        return ", ".join(found) or "in their labels, their split or a skipped file"


def survey(settings: Settings, download: bool = True) -> Survey:
    return Survey(*load_dataset(settings, download))
