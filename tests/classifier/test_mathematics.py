import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fecam_cli.classifier.backend import NUMPY, Backend
from fecam_cli.classifier.formula import Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier, Summary, loader
from fecam_cli.classifier.moments import measure, merge_exactly
from fecam_cli.errors import FecamError
from fecam_cli.records import Task
from fecam_cli.settings import METHODS, Settings
from tests import literal
from tests.material import blobs, on_each_device


def uneven(sizes, width=24, **options):
    data = blobs(len(sizes), max(sizes), 4, width, **options)
    x, y = data["X_train"], data["y_train"]
    rows = np.concatenate([np.flatnonzero(y == k)[:size] for k, size in enumerate(sizes)])
    return x[rows], y[rows], data["X_test"]


def fitted(x, y, backend=NUMPY, **settings):
    formula, space = resolve(Settings(**settings), non_negative=x.min() >= 0)
    empty = IncrementalClassifier(formula=formula, space=space, feature_dim=x.shape[1])
    return empty.with_tasks(
        [Task(classes=[str(label) for label in np.unique(y)])],
        lambda _, name: Summary(loader(measure(name, x[y == int(name)], space, backend))),
    )


def scored(x, y, queries, backend=NUMPY, **settings):
    return fitted(x, y, backend, **settings).distances(queries, backend)


@given(
    sizes=st.lists(st.integers(2, 60), min_size=1, max_size=10),
    width=st.sampled_from([2, 9, 40, 131]),
    power=st.sampled_from([0, 0.3, 0.5, 1]),
    gammas=st.sampled_from([(1, 1), (3, 0), (0.1, 0.05), (100, 100)]),
    normalize=st.sampled_from(["correlation", "determinant", "none"]),
)
def test_the_fast_code_matches_a_literal_algorithm_1(sizes, width, power, gammas, normalize):
    x, y, queries = uneven(sizes, width)
    options = {"gamma1": gammas[0], "gamma2": gammas[1], "normalize": normalize}
    if width == 2:
        options["gamma2"] = 0  # two samples in two dimensions are perfectly correlated
    ours = scored(x, y, queries, recipe="algorithm1", tukey=power, **options)
    assert_allclose(ours, literal.algorithm1(x, y, queries, power, **options), rtol=1e-3)


@pytest.mark.parametrize("gamma2", [0, 1])
def test_five_samples_of_64_dimensions_match_with_and_without_the_second_shrinkage(gamma2):
    x, y, queries = uneven([5, 5], 64)
    ours = scored(x, y, queries, recipe="algorithm1", gamma2=gamma2)
    assert_allclose(ours, literal.algorithm1(x, y, queries, gamma2=gamma2), rtol=1e-5)


@pytest.mark.parametrize("normalize", ["correlation", "none"])
def test_unshrunk_singular_covariances_get_a_pseudo_inverse(normalize):
    x, y, queries = uneven([3, 12, 50])
    options = {"gamma1": 0, "gamma2": 0, "normalize": normalize}
    ours = scored(x, y, queries, recipe="algorithm1", **options)
    assert_allclose(ours, literal.algorithm1(x, y, queries, **options), rtol=1e-3)


@given(sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6))
def test_the_pooled_method_matches_its_description(sizes):
    x, y, queries = uneven(sizes)
    ours = scored(x, y, queries, method="fecam-pooled")
    assert_allclose(ours, literal.pooled(x, y, queries), rtol=1e-4)


@given(
    cuts=st.lists(st.integers(1, 19), unique=True, min_size=1), width=st.sampled_from([8, 40, 90])
)
def test_moments_merge_exactly(cuts, width):
    x, space = uneven([20], width)[0], Space(power=0.5, unit=False)
    whole = measure("a", x, space)
    merged, *rest = [measure("a", piece, space) for piece in np.split(x, sorted(cuts))]
    for piece in rest:
        merged = merge_exactly(merged, piece)
    assert merged.count == 20
    assert_allclose(merged.mean, x.astype(float).mean(axis=0))
    assert_allclose(merged.covariance(), np.cov(np.sqrt(x.astype(float)).T), atol=1e-12)
    assert (merged.scatter is None) == (whole.scatter is None)


def test_a_few_samples_are_kept_at_their_rank_and_not_as_samples():
    x, y, _ = uneven([5], 512)
    moments = measure("a", x, Space(power=None, unit=False))
    (model,) = fitted(x, y).class_models()[1]
    assert moments.scatter_factor.shape == (4, 512)
    assert model.directions.shape == (5, 512)
    gram = moments.scatter_factor @ moments.scatter_factor.T
    assert_allclose(gram, np.diag(gram.diagonal()), atol=1e-9)


@on_each_device
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("signed", [False, True])
def test_torch_gives_the_distances_of_numpy(device, method, signed):
    x, y, queries = uneven([1, 5, 40, 90, 200], 70, signed=signed)
    on_torch = scored(x, y, queries, Backend(device), method=method)
    assert_allclose(on_torch, scored(x, y, queries, method=method), rtol=1e-4)


@on_each_device
def test_one_singular_class_in_a_batch_does_not_spoil_the_others(device):
    x, y, queries = uneven([10, 60])
    options = {"gamma1": 0, "gamma2": 0, "normalize": "determinant"}
    on_torch = scored(x, y, queries, Backend(device), **options)
    assert_allclose(on_torch, scored(x, y, queries, **options), rtol=1e-3)


DEGENERATE = {
    "one sample": [[9, 9]],
    "identical samples": [[9.1, 9.7]] * 7,
    "a constant dimension": [[9, 8], [9, 9], [9, 10]],
    "a line": [[8, 9], [9, 9.5], [10, 10]],
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_classes_are_still_recognized(case, method):
    odd = np.array(DEGENERATE[case], dtype=np.float32)
    usual = np.abs(np.random.default_rng(0).normal([9, 0.5], 0.2, (20, 2))).astype(np.float32)
    x, y = np.vstack([odd, usual]), np.repeat([0, 1], [len(odd), 20])
    found = scored(x, y, x, method=method)
    assert np.isfinite(found).all()
    assert (found.argmin(axis=1) == y).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("x", [np.diag([1.0, 2, 3, 4]), np.zeros((4, 4)), np.ones((4, 1))])
def test_nothing_but_single_samples_gives_finite_distances(method, x):
    assert np.isfinite(scored(x, np.arange(4), x, method=method)).all()


def test_a_class_without_variance_has_the_euclidean_distance():
    x, queries = np.array([[4.0, 9.0]]), np.array([[1.0, 1.0]])
    assert_allclose(scored(x, np.zeros(1, int), queries, recipe="algorithm1"), [[1 + 4]])


@pytest.mark.parametrize("count", [5, 200])
def test_shrinkage_that_breaks_definiteness_names_the_class_and_the_flag(count):
    x = np.random.default_rng(0).normal(size=(count, 32))
    x -= x.mean(axis=1, keepdims=True)  # as after a LayerNorm, so that V2 < 0
    with pytest.raises(FecamError, match=r"class '7'.*--gamma2 0"):
        scored(x, np.full(count, 7), x, gamma1=1, gamma2=3)


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        (-1, {"recipe": "resnet"}, r"class '3' has negative.*--tukey off"),
        (0, {"tukey": 0}, r"class '3' has features that are 0.*--tukey"),
        (1e30, {"tukey": 2}, r"class '3' has features above.*--tukey"),
        (1, {"normalize": "none"}, r"class '3' has no variance.*--normalize"),
    ],
)
def test_impossible_cases_name_the_class_and_the_flag(value, settings, message):
    x = np.array([[1, value], [1, 1]], dtype=np.float32)
    with pytest.raises(FecamError, match=message):
        scored(x, np.array([3, 3]), x, **settings)


def test_a_stray_negative_value_keeps_its_sign_when_scored():
    x = np.array([[4.0, 4.0]])
    found = scored(x, np.zeros(1, int), np.array([[-4.0, 4.0]]), recipe="algorithm1")
    assert_allclose(found, [[16]])


def test_a_feature_that_hardly_fires_in_the_base_task_does_not_decide_the_common_distance():
    rng = np.random.default_rng(0)
    centers = rng.uniform(1, 9, (5, 16))
    y = np.repeat(np.arange(5), 100)
    x, queries = np.abs(centers[y] + rng.normal(0, 0.5, (2, len(y), 16)))
    x[:, 0] = 0
    x[0, 0] = 1e-5  # so the covariance can be inverted, but only just
    queries[:, 0] = 0.1
    distances = scored(x, y, queries, method="fecam-common")
    assert np.mean(distances.argmin(axis=1) == y) > 0.95
