import numpy as np
import pytest

from fecam_cli.report.analyses import analyse, mean_spectrum, tsne
from fecam_cli.report.figures import draw
from tests.report.samples import result

pytestmark = pytest.mark.filterwarnings("error")

LABELS = np.repeat([0, 1], 12)


def blobs():
    """Two classes far apart, the second three times as wide."""
    noise = np.random.default_rng(0).random((24, 5))
    return (noise * (1 + 2 * LABELS[:, None]) + 20 * LABELS[:, None]).astype(np.float32)


def test_a_spectrum_is_the_root_of_the_covariance_eigenvalues_averaged_over_classes():
    features = blobs()
    roots = [np.linalg.eigvalsh(np.cov(features[c == LABELS].T))[::-1] ** 0.5 for c in (0, 1)]
    assert mean_spectrum(features, LABELS) == pytest.approx(np.mean(roots, axis=0))


def test_a_spectrum_still_falls_when_class_sizes_differ():
    spectrum = mean_spectrum(blobs()[:15], np.array([0] * 12 + [1, 1, 2]))
    assert len(spectrum) == 5
    assert (np.diff(spectrum) <= 0).all()


def test_base_and_new_classes_are_analysed_apart():
    found = analyse(blobs(), np.sqrt(blobs()), LABELS, LABELS == 0, ["a", "b"])
    assert (found.new_spectrum > found.base_spectrum).all()
    for points in (found.raw_map, found.tukey_map):
        gaps = np.linalg.norm(points[:, None] - points, axis=2)
        assert (LABELS[gaps.argsort()[:, 1]] == LABELS).all()


def test_tsne_gives_the_same_map_each_time():
    assert (tsne(blobs()) == tsne(blobs())).all()


@pytest.mark.parametrize(
    ("features", "labels", "stems"),
    [
        (np.ones((0, 3)), [], set()),
        (np.eye(2), [0, 1], set()),
        (np.eye(3), [0, 0, 0], {"singular-values"}),
        (np.ones((6, 3)), [0, 0, 0, 1, 1, 1], {"singular-values"}),
        (np.arange(4.0)[:, None] * 1e-30, [0, 0, 1, 1], {"singular-values", "tsne"}),
    ],
)
def test_a_scant_sample_without_new_classes_gives_the_figures_that_it_can(features, labels, stems):
    found = analyse(features, None, np.array(labels, int), np.ones(len(labels), bool), "ab")
    assert set(draw([result()], found)) == {"accuracy", "task-matrix", *stems}
