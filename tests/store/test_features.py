import numpy as np
import pytest

from fecam_cli.store.features import FeatureStore
from tests.material import stored


@pytest.mark.parametrize(
    "rows", [[], [7], [0, 1, 2, 9, 30, 31, 299], [5, 5, 3, 200, 4], range(0, 300, 7), range(300)]
)
def test_any_rows_are_read_as_they_are_stored(imported, monkeypatch, rows):
    monkeypatch.setattr("fecam_cli.store.features.BLOCK_ROWS", 64)
    monkeypatch.setattr("fecam_cli.store.hdf5.CHUNK_BYTES", 512)  # eight rows
    rows = np.array(rows, np.intp)
    with FeatureStore(imported / "features") as store:
        found = store.train.features(rows)
    assert np.array_equal(found, stored(imported / "features/train.h5", "features")[rows])
