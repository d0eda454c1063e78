import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fecam_cli import FeCAM
from fecam_cli.settings import METHODS
from tests import literal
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


@pytest.mark.slow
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


def test_means_and_covariances_are_those_of_the_printed_algorithm():
    model, own = FeCAM(recipe="algorithm1").fit(X, Y), X[Y == 3].astype(float)
    sigma = literal.shrunk(np.cov(np.sqrt(own), rowvar=False), 1, 1)
    expected = sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma)))
    assert_allclose(model.means_[3], own.mean(axis=0))
    assert_allclose(model.get_covariance(3), expected, atol=1e-5)
    assert_allclose(model.get_precision(3), np.linalg.inv(expected), atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_forgetting_gives_the_model_that_never_had_the_classes(method):
    kept = ~np.isin(Y, [2, 7])
    forgetful, never = FeCAM(method).fit(X, Y).forget([2, 7]), FeCAM(method).fit(X[kept], Y[kept])
    assert_allclose(forgetful.decision_function(QUERIES), never.decision_function(QUERIES))
    with pytest.raises(ValueError, match="no class 2"):
        forgetful.forget(2)


def test_column_names_are_saved(tmp_path):
    frame = pd.DataFrame(X).add_prefix("f")
    FeCAM().fit(frame, Y).save(tmp_path / "stats.h5")
    loaded = FeCAM.load(tmp_path / "stats.h5")
    assert loaded.feature_names_in_.tolist() == list(frame)
    with pytest.raises(ValueError, match="feature names should match"):
        loaded.predict(frame.iloc[:, ::-1])


def test_labels_above_the_signed_range_stay_apart(tmp_path):
    labels = Y.astype(np.uint64) + np.uint64(2**63 - 3)
    FeCAM().fit(X, labels).save(tmp_path / "stats.h5")
    assert FeCAM.load(tmp_path / "stats.h5").classes_.tolist() == sorted(set(labels.tolist()))


def test_a_thread_predicts_with_a_whole_model_while_another_learns():
    model, wholes = FeCAM("fecam-pooled"), {}
    for last in range(2, 10):
        wholes[last + 1] = FeCAM("fecam-pooled").fit(X[last >= Y], Y[last >= Y])
    model.fit(X[Y < 3], Y[Y < 3])
    with ThreadPoolExecutor(1) as pool:
        learning = [pool.submit(model.partial_fit, X[k == Y], Y[k == Y]) for k in range(3, 10)]
        seen = [model.decision_function(QUERIES) for _ in range(50)]
    assert [each.exception() for each in learning] == [None] * 7
    for scores in [*seen, model.decision_function(QUERIES)]:
        assert_allclose(scores, wholes[scores.shape[1]].decision_function(QUERIES), rtol=1e-4)
    assert len(model.classes_) == 10


class Fixed(FeCAM):
    def __init__(self):
        super().__init__(gamma1=10)


class WithOwnParameter(FeCAM):
    def __init__(self, seed, gamma1=10):  # `seed` is also the name of a setting
        super().__init__(gamma1=gamma1)
        self.seed = seed


class PassingOn(FeCAM):
    def __init__(self, note="", **kwargs):
        super().__init__(**kwargs)
        self.note = note


class WithoutSuper(FeCAM):
    def __init__(self, gamma1=10):
        self.gamma1 = gamma1


def unpickled(model):
    """A copy by pickle, which looks a class up by the name of its module."""
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("kind", "own", "passed_on"),
    [
        (Fixed, {}, {}),
        (WithOwnParameter, {"seed": ["any", "value"]}, {}),
        (PassingOn, {"note": "mine"}, {"gamma1": 10}),
        (WithoutSuper, {}, {}),
    ],
)
def test_a_subclass_keeps_its_settings_however_it_is_copied(tmp_path, kind, own, passed_on):
    expected = FeCAM(gamma1=10).fit(X, Y).decision_function(QUERIES)
    begun = kind(**own, **passed_on).partial_fit(X[Y < 6], Y[Y < 6])
    begun.save(tmp_path / "stats.h5")
    copies = [unpickled(begun), kind.load(tmp_path / "stats.h5", **own), begun]
    models = [each.partial_fit(X[Y >= 6], Y[Y >= 6]) for each in copies]
    models += [clone(each).fit(X, Y) for each in copies]
    for model in models:
        assert type(model) is kind
        assert model.get_params() == begun.get_params()
        assert_allclose(model.decision_function(QUERIES), expected, rtol=1e-5)


def test_a_subclass_goes_on_with_the_settings_of_the_file_that_it_loads(tmp_path):
    FeCAM().fit(X[Y < 6], Y[Y < 6]).save(tmp_path / "stats.h5")
    loaded = Fixed.load(tmp_path / "stats.h5").partial_fit(X[Y >= 6], Y[Y >= 6])
    assert_allclose(loaded.decision_function(QUERIES), FeCAM().fit(X, Y).decision_function(QUERIES))


def test_a_grid_search_varies_the_parameters_of_a_subclass():
    grid = {"gamma1": [3, 1000]}
    theirs = GridSearchCV(WithOwnParameter(0), grid | {"seed": [1]}, error_score="raise").fit(X, Y)
    ours = GridSearchCV(FeCAM(), grid).fit(X, Y)
    scores = theirs.cv_results_["mean_test_score"]
    assert scores.tolist() == ours.cv_results_["mean_test_score"].tolist()
    assert scores[0] != scores[1]


def test_a_subclass_is_compared_with_its_own_settings(fecam, imported, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards
    Path("mine.py").write_text(
        "from fecam_cli import FeCAM\n"
        "class A(FeCAM):\n"
        "    def __init__(self, seed=0):\n"
        "        super().__init__(gamma1=1000)\n"
    )
    default, mine = fecam("compare --methods fecam,mine:A --json").json
    (flagged,) = fecam("compare --methods fecam --gamma1 1000 --json").json
    assert mine["steps"] == flagged["steps"] != default["steps"]
