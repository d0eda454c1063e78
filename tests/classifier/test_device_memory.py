"""Scoring on a torch device takes no more memory for more classes."""

import numpy as np
from numpy.testing import assert_allclose

from fecam_cli import FeCAM
from fecam_cli.classifier.backend import NUMPY, Backend
from fecam_cli.classifier.forms import LowRank
from fecam_cli.classifier.scoring import squared_distances
from fecam_cli.store.stats import StatsFile
from tests.material import on_each_device


@on_each_device
def test_the_largest_array_on_a_device_does_not_grow_with_the_classes(
    device, monkeypatch, tmp_path
):
    rng, sizes, put = np.random.default_rng(0), [], Backend.put
    monkeypatch.setattr(Backend, "put", lambda self, x: sizes.append(x.size) or put(self, x))
    features = rng.normal(size=(8, 16))
    FeCAM().fit(features, [0, 1] * 4).save(tmp_path / "stats.h5")
    with StatsFile(tmp_path / "stats.h5") as stats:
        formula = stats.header.formula
    models = [
        LowRank(prototype=row, directions=rng.normal(size=(2, 16)), weights=np.ones(2))
        for row in rng.normal(size=(1200, 16))
    ]

    def score(count, backend):
        sizes.clear()
        found = squared_distances(features, formula, models[:count], None, count, backend, int)
        return found, max(sizes)

    (_, few), (found, many) = (score(count, Backend(device)) for count in (300, 1200))
    assert few == many
    assert_allclose(found, score(1200, NUMPY)[0], rtol=1e-6)
