import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fecam_cli import FeCAM
from fecam_cli.settings import METHODS
from tests.material import blobs, distances

DATA = blobs()
X, Y, QUERIES = DATA["X_train"], DATA["y_train"], DATA["X_test"]


@parametrize_with_checks([FeCAM(), FeCAM("fecam-pooled")])
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


def test_it_works_in_a_pipeline_and_a_grid_search():
    grid = {"fecam__gamma1": np.array([0.1, 1]), "fecam__method": ["fecam", "ncm"]}
    search = GridSearchCV(make_pipeline(PCA(12), FeCAM()), grid, cv=3, error_score="raise").fit(
        X, Y
    )
    assert search.score(QUERIES, DATA["y_test"]) > 0.8


@pytest.mark.parametrize("method", ["fecam", "fecam-pooled", "fecam-diagonal", "ncm"])
def test_partial_fits_add_up_to_one_fit(method):
    pieces = FeCAM(method)
    for rows in np.array_split(np.arange(len(X)), 60):
        pieces.partial_fit(X[rows], Y[rows])
    whole = FeCAM(method).fit(X, Y)
    assert_allclose(pieces.decision_function(QUERIES), whole.decision_function(QUERIES), rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_it_shares_its_mathematics_and_its_file_with_the_commands(fecam, imported, method):
    fecam(f"fit --init-cls 10 --method {method}")
    expected, loaded = -distances(fecam), FeCAM.load(imported / "stats.h5")
    assert loaded.classes_.tolist() == list(range(10))
    assert_allclose(loaded.decision_function(QUERIES), expected, rtol=1e-4)
    assert_allclose(FeCAM(method).fit(X, Y).decision_function(QUERIES), expected, rtol=1e-4)
    loaded.save(imported / "stats.h5")
    assert_allclose(-distances(fecam), expected)


@pytest.mark.parametrize(
    "labels", [np.arange(10) * 11 - 30, np.array(list("jihgfedcbé")), np.arange(10.0)]
)
def test_a_saved_classifier_goes_on_learning_with_its_own_labels(tmp_path, labels):
    FeCAM(gamma1=2).fit(X[Y < 6], labels[Y[Y < 6]]).save(tmp_path / "stats.h5")
    loaded = FeCAM.load(tmp_path / "stats.h5").partial_fit(X[Y >= 6], labels[Y[Y >= 6]])
    expected = FeCAM(gamma1=2).fit(X, labels[Y]).predict(QUERIES)
    assert loaded.predict(QUERIES).tolist() == expected.tolist()
    assert loaded.classes_.dtype == labels.dtype


def test_a_failed_partial_fit_changes_nothing():
    model = FeCAM().fit(X, Y)
    before = model.decision_function(QUERIES)
    with pytest.raises(ValueError, match="negative"):
        model.partial_fit(-X[:3], [20, 20, 20])
    assert_allclose(model.decision_function(QUERIES), before)


@pytest.mark.parametrize(("first", "later"), [([True, False], [2, 3]), ([1, 2], ["1", "01"])])
def test_labels_of_another_kind_are_refused_and_never_merged(first, later):
    with pytest.raises(ValueError, match="same kind"):
        FeCAM().fit(X[:2], first).partial_fit(X[:2], later)


def test_equal_labels_of_another_type_are_one_class():
    assert FeCAM().fit(X[:2], [0, 1]).partial_fit(X[:2], [1.0, 2.0]).classes_.tolist() == [0, 1, 2]
