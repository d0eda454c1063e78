"""The data set that the settings name, for the two stages that read images."""

import logging

from fecam_cli.command_settings import NO_TABLE, OWN_TEST_SPLIT
from fecam_cli.data.dataset import Dataset
from fecam_cli.errors import FecamError
from fecam_cli.run.config import Origin, Resolved
from fecam_cli.run.context import Context
from fecam_cli.settings import COLUMNS, Settings

log = logging.getLogger(__name__)


def _open(context: Context, settings: Settings, download: bool) -> Dataset:
    from fecam_cli.data.catalog import open_dataset  # it loads Pillow, which `fit` does not need

    if settings.dataset is None:
        raise FecamError(f"nothing in {context.directory.root} names its images", "give --dataset")
    return open_dataset(settings, download)


def _listed(context: Context, settings: Settings) -> Dataset | FecamError:
    """Return the data set, or the error that opening it gave. Each context lists it once."""
    if settings not in context.datasets:
        try:
            context.datasets[settings] = _open(context, settings, download=False)
        except FecamError as error:
            context.datasets[settings] = error
    return context.datasets[settings]


def dataset_at_hand(context: Context, settings: Settings) -> Dataset | None:
    """Return the data set if it is there. Outputs outlive their images, so it may not be."""
    found = _listed(context, settings)
    return found if isinstance(found, Dataset) else None


def refuse_idle_data_flags(flags: Settings, dataset: Dataset) -> None:
    """Refuse the flags that had no effect on how this data set was read."""
    if not dataset.settings.test_fraction:
        OWN_TEST_SPLIT.refuse(flags)
    if not dataset.settings.given(*COLUMNS):
        NO_TABLE.refuse(flags)


def check_dataset(context: Context, settings: Settings) -> None:
    """Raise an error unless the data set is there or can be downloaded, and takes the flags."""
    from fecam_cli.data.builtin.locating import NotDownloadedError

    found = _listed(context, settings)
    if isinstance(found, Dataset):
        refuse_idle_data_flags(context.flags, found)
    elif not isinstance(found, NotDownloadedError):
        raise found


def fetch_dataset(context: Context, settings: Resolved) -> Dataset:
    """Return the data set, after downloading it if need be."""
    if settings.origins.get("dataset") is Origin.DEFAULT:
        log.info("No --dataset is named: using scikit-learn's handwritten digits")
    values = settings.values
    return dataset_at_hand(context, values) or _open(context, values, download=True)
