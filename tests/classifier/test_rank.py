"""`--rank`: each class keeps a few directions of its scatter."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli import FeCAM
from fecam_cli.classifier.formula import Space, resolve
from fecam_cli.classifier.incremental import IncrementalClassifier
from fecam_cli.classifier.moments import measure, merge_exactly, merge_halves
from fecam_cli.errors import FecamError
from fecam_cli.settings import Settings
from tests import literal
from tests.material import blobs, distances

DATA = blobs(width=24)
X, Y, QUERIES = DATA["X_train"].astype(float), DATA["y_train"], DATA["X_test"].astype(float)
POOLED = "--method fecam-pooled"


def scores(model):
    return -model.decision_function(QUERIES)


@pytest.mark.parametrize("rank", [1, 4, 24, 100])
@pytest.mark.parametrize("most", [3, 12, 30])
def test_the_ranked_method_matches_its_description(rank, most):
    rows = np.concatenate([np.flatnonzero(label == Y)[: most - label % 3] for label in range(10)])
    model = FeCAM("fecam-pooled", rank=rank).fit(X[rows], Y[rows])
    assert_allclose(scores(model), literal.pooled(X[rows], Y[rows], QUERIES, rank), rtol=1e-5)


@pytest.mark.parametrize("merge", [merge_exactly, merge_halves])
def test_merging_keeps_the_mean_and_every_variance(merge):
    a, b = (measure("x", part, Space(power=0.5, unit=False)) for part in (X[:70], X[70:]))
    whole, cut = merge(a, b), merge(a.truncated(3), b.truncated(3)).truncated(3)
    assert cut.scatter_factor.shape == (3, 24)
    assert_allclose(cut.mean, whole.mean)
    assert_allclose(cut.variances(), whole.variances(), rtol=1e-6)


def test_forgetting_is_exact_and_so_are_new_classes():
    model = FeCAM("fecam-pooled", rank=3).fit(X[Y < 5], Y[Y < 5]).partial_fit(X[Y > 4], Y[Y > 4])
    without = FeCAM("fecam-pooled", rank=3).fit(X[Y != 2], Y[Y != 2])
    assert (scores(model.forget(2)) == scores(without)).all()


def test_adding_to_known_classes_comes_close():
    model = FeCAM("fecam-pooled", rank=12)
    for part in np.array_split(np.arange(len(X)), 3):
        model.partial_fit(X[part], Y[part])
    assert_allclose(scores(model), scores(FeCAM("fecam-pooled", rank=12).fit(X, Y)), rtol=0.05)


def taught(rank, *batches):
    """A classifier whose class "a" has learned these batches of rows of X, beside a class "b"."""
    formula, space = resolve(Settings(method="fecam-pooled", rank=rank), non_negative=True)
    model = IncrementalClassifier(formula=formula, space=space, feature_dim=X.shape[1])
    for name, rows in [("b", range(200, 204)), *(("a", rows) for rows in batches)]:
        model = model.add_features({name: (X[rows], np.array(rows, np.uint64))}).loaded()
    return model


@pytest.mark.parametrize(
    ("rank", "batches"),
    [
        (None, [range(30)]),
        (7, [range(8)]),  # eight samples vary in seven directions
        (16, [range(4), range(4, 12)]),  # merged as a matrix, and factored again
        (32, [range(30)]),  # more directions than the features have
    ],
)
@pytest.mark.parametrize("left", [1, 2, 5])
def test_removing_from_a_class_that_is_not_truncated_is_exact(rank, batches, left):
    whole, gone = taught(rank, *batches), np.arange(left, batches[-1].stop)
    rest = whole.unlearn("a", X[gone], gone.astype(np.uint64))
    assert not whole.is_truncated("a")
    assert not rest.is_truncated("a")
    expected = taught(rank, range(left)).distances(QUERIES)
    assert_allclose(rest.distances(QUERIES), expected, rtol=1e-5)


@pytest.mark.parametrize("batches", [[range(8)], [range(4), range(4, 8)], [range(30)]])
def test_a_class_with_more_directions_than_the_rank_is_truncated(batches):
    model = taught(6, *batches)
    assert model.is_truncated("a")
    assert not model.is_truncated("b")
    assert model.unlearn("a", X[:3], np.arange(3, dtype=np.uint64)).is_truncated("a")


def test_the_rank_of_a_model_cannot_rise():
    model = FeCAM("fecam-pooled", rank=3).fit(X, Y).set_params(rank=None)
    with pytest.raises(FecamError, match="`rank`"):
        model.partial_fit(X, Y)


def test_stored_moments_give_any_lower_rank_without_their_features(fecam, imported):
    fecam(f"fit {POOLED} --rank 2 --features fecam-run/features --run-dir direct")
    expected = distances(fecam, "--run-dir direct")
    fecam(f"fit {POOLED}")
    assert_allclose(distances(fecam, "--rank 2"), expected, rtol=1e-5)
    (imported / "features").rename("elsewhere")
    for rank in (5, 2):
        fecam(f"fit --force --rank {rank}")
    assert FeCAM.load(imported / "stats.h5").rank == 2
    assert "needs the features" in fecam("fit --force --rank 3", status=1).err
    (imported.parent / "elsewhere").rename(imported / "features")
    assert_allclose(distances(fecam), expected, rtol=1e-5)


def test_a_higher_rank_or_another_method_measures_anew(fecam, imported):
    fecam(f"fit {POOLED}")
    full = distances(fecam)
    fecam("fit --force --rank 2")
    assert "do not serve" in fecam("evaluate --method fecam", status=1).err
    assert "--rank was 2, now 0" in fecam("fit --rank 0", status=1).err
    fecam("fit --force --rank 0")
    assert (distances(fecam) == full).all()


def test_only_the_pooled_method_takes_a_rank(fecam, imported):
    assert "--method fecam-pooled" in fecam("fit --rank 2", status=2).err
    assert "--rank 2" in fecam("compare --methods ncm,lda --rank 2", status=2).err
    plain, ranked = (
        fecam(f"compare --methods fecam,fecam-pooled --json {flag}").json
        for flag in ("", "--rank 2")
    )
    assert plain[0]["steps"] == ranked[0]["steps"]
    assert ranked[1]["stored_bytes"] < plain[1]["stored_bytes"] / 1.5
    assert fecam(f"tune {POOLED} --rank 1,2,0 --json").json["tuned"] == ["method", "rank"]


def test_added_images_outlive_a_change_of_rank_and_of_tasks(fecam, photos, tiny):
    (photos / "fox").rename("fox")
    fecam(f"run --dataset photos {tiny} {POOLED}")
    fecam("add --label fox fox --no-index")
    fecam("fit --force --rank 2 --init-cls 1")
    assert "approximately" in fecam("add --label cat fox/000.png").err
    assert "fox" in FeCAM.load("fecam-run/stats.h5").classes_
    with h5py.File("fecam-run/stats.h5", locking=False) as file:
        records = [each for task in file["moments"].values() for each in task.values()]
        assert {each.dtype["root"].shape[0] for each in records} == {2}


@pytest.mark.parametrize("command", ["fit", "add photos"])
def test_cutting_added_classes_can_be_undone(fecam, photos, tiny, command):
    fecam(f"add photos {tiny}")
    before = Path("fecam-run/stats.h5").read_bytes()
    fecam(f"{command} --force --rank 1")
    assert "add all images anew" in fecam(f"{command} --force --rank 2", status=1).err
    fecam("undo")
    assert Path("fecam-run/stats.h5").read_bytes() == before
