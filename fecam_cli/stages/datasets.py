"""From settings to a data set, in the same way for every stage that reads images."""

import logging
from dataclasses import replace
from pathlib import Path

from fecam_cli.data.catalog import open_dataset
from fecam_cli.data.dataset import Dataset, Split
from fecam_cli.data.protocol import Listing
from fecam_cli.settings import Settings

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
