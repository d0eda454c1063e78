"""What the two stages that read images share: the data set that their settings name."""

import logging
from abc import abstractmethod
from functools import cached_property

from fecam_cli.data.dataset import Dataset
from fecam_cli.errors import FecamError
from fecam_cli.run.stages import Stage
from fecam_cli.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_DATASET = "digits"


class ImageStage(Stage):
    @property
    @abstractmethod
    def settings(self) -> Settings:
        """All that the stage would run with, before defaults."""

    @property
    def dataset_name(self) -> str | None:
        """`--dataset` as it is settled. The digits are the default only in a blank run."""
        return self.settings.dataset or (DEFAULT_DATASET if self.held.is_blank else None)

    def _open(self, download: bool) -> Dataset:
        from fecam_cli.data.catalog import open_dataset

        if self.dataset_name is None:
            raise FecamError(f"nothing in {self.run.root} names its images: give --dataset")
        return open_dataset(self.settings.over(Settings(dataset=self.dataset_name)), download)

    @cached_property
    def _found(self) -> Dataset | FecamError:
        try:
            return self._open(download=False)
        except FecamError as error:
            return error

    @property
    def data_at_hand(self) -> Dataset | None:
        """The data set, if it is there. Outputs outlive images, and a plan fetches nothing."""
        return self._found if isinstance(self._found, Dataset) else None

    def check_data(self) -> None:
        """Raise unless the data set is there or can be downloaded, and takes the flags given."""
        from fecam_cli.data.builtin.locating import NotDownloadedError

        if isinstance(self._found, Dataset):
            self.request.check_dataset_flags(self._found.settings)
        elif not isinstance(self._found, NotDownloadedError):
            raise self._found

    def fetch_data(self) -> Dataset:
        """The data set, after any download."""
        if not self.settings.dataset and self.dataset_name:
            log.info("No --dataset is named: using scikit-learn's handwritten digits")
        return self.data_at_hand or self._open(download=True)
