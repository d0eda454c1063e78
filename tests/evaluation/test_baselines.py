import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fecam_cli.evaluation.baselines import baseline_named, mensink, ranpac
from fecam_cli.settings import BASELINES
from tests.material import blobs

DATA = blobs(classes=6, train=60, test=30, signed=True)
X, Y = DATA["X_train"], DATA["y_train"]


@pytest.fixture(autouse=True)
def _narrow_projection(monkeypatch):
    monkeypatch.setattr(ranpac, "RANPAC_WIDTH", 120)


def taught(name, tasks=((0, 1, 2), (3, 4), (5, 0))):
    head = baseline_named(name)(X.shape[1], 6, 0)
    for task in tasks:
        head.learn(X[np.isin(Y, task)], Y[np.isin(Y, task)])
    return head


def hits(head):
    return head.distances(DATA["X_test"], 6).argmin(axis=1) == DATA["y_test"]


@pytest.mark.parametrize("name", ["lda", "fetril", "deesil", "ranpac", "joint", "mensink"])
def test_a_baseline_keeps_its_old_classes(name):
    right = hits(taught(name, [(0, 1, 2, 3), (4, 5)]))
    assert right[DATA["y_test"] < 4].mean() > 0.6
    assert right.mean() > 0.7


def test_finetuning_forgets_what_joint_training_keeps():
    tasks, old = [(0, 1), (2, 3), (4, 5)], DATA["y_test"] < 2
    assert (
        hits(taught("finetune", tasks))[old].mean() < hits(taught("joint", tasks))[old].mean() - 0.1
    )


def test_lda_in_tasks_is_scikit_learns_at_once():
    ours = -taught("lda", [(0, 1), (2, 3), (4, 5)]).distances(DATA["X_test"], 6)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(X, Y).decision_function(DATA["X_test"])
    assert_allclose(ours, theirs - np.log(1 / 6), atol=0.02)


@pytest.mark.parametrize("width", [120, 500, 1000], ids=["products", "first dual", "dual"])
def test_ranpac_is_the_ridge_regression_on_every_sample(monkeypatch, width):
    monkeypatch.setattr(ranpac, "RANPAC_WIDTH", width)
    monkeypatch.setattr(ranpac, "RANPAC_RIDGES", np.array([10.0]))
    head = taught("ranpac", [(0, 1, 2, 3), (4, 5)])
    h = np.maximum(X @ head.projection, 0).astype(float)
    expected = np.linalg.solve(h.T @ h + 10 * np.eye(width), h.T @ np.eye(6)[Y])
    assert_allclose(head.weights, expected, atol=1e-5)
    assert (head.products is None) == (width == 1000)


def test_deesil_never_retrains_a_class():
    assert_allclose(taught("deesil").weights[:, 0], taught("deesil", [(0, 1, 2)]).weights[:, 0])


@pytest.mark.parametrize("name", BASELINES)
def test_only_the_bound_grows_with_the_samples_seen(name):
    grows = taught(name).stored_bytes() > taught(name, [(0, 1)]).stored_bytes()
    assert grows == baseline_named(name).bound == (name == "joint")


def test_mensinks_gradient_is_that_of_its_loss():
    rng = np.random.default_rng(0)
    w, step, means = (
        rng.normal(size=(4, 16)) / 4,
        rng.normal(size=(4, 16)),
        rng.normal(size=(6, 16)),
    )
    ahead, behind = (mensink.loss(w + h * step, X, Y, means) for h in (1e-6, -1e-6))
    assert (mensink.gradient(w, X, Y, means) * step).sum() == pytest.approx((ahead - behind) / 2e-6)


def test_mensink_learns_its_metric_on_the_base_task_alone():
    assert_allclose(taught("mensink").metric, taught("mensink", [(0, 1, 2)]).metric)


def test_mensink_learns_to_ignore_noise_in_new_classes_too():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 10
    signal = rng.normal(size=(10, 4))[y] + 0.1 * rng.normal(size=(3000, 4))
    x = np.hstack([signal, 4 * rng.normal(size=(3000, 30))])
    head = baseline_named("mensink")(34, 10, 0)
    for task in (y < 7, y >= 7):
        head.learn(x[task], y[task])
    euclidean = ((x[:, None] / np.linalg.norm(x, axis=1)[:, None, None] - head.means) ** 2).sum(2)
    ours, plain = (
        (d.argmin(axis=1) == y)[y >= 7].mean() for d in (head.distances(x, 10), euclidean)
    )
    assert ours > plain + 0.2
