import shlex

import numpy as np
import pytest

from fecam_cli import FeCAM
from fecam_cli.run import protocol
from tests.material import blobs, flip_a_bit, snapshot, write_npz

GRID = "--gamma1 0.1,1,30 --gamma2 0 --class-order natural"


def accuracies(fecam, flags=GRID):
    return [trial["accuracy"] for trial in fecam(f"tune {flags} --json").json["grid"]]


def test_the_grid_is_the_accuracy_on_the_validation_rows_of_the_base_task(fecam):
    data, more = blobs(train=12), blobs(train=1, test=60)
    write_npz("a.npz", **data, X_val=more["X_test"], y_val=more["y_test"])
    fecam("import a.npz")
    train, val = data["y_train"] < 5, more["y_test"] < 5
    models = [FeCAM(gamma1=gamma, gamma2=0) for gamma in (0.1, 1, 30)]
    fitted = [model.fit(data["X_train"][train], data["y_train"][train]) for model in models]
    expected = [100 * model.score(more["X_test"][val], more["y_test"][val]) for model in fitted]
    tuning = fecam(f"tune {GRID} --json").json
    assert [trial["accuracy"] for trial in tuning["grid"]] == pytest.approx(expected)
    assert tuning["best"]["gamma1"] == (0.1, 1, 30)[np.argmax(expected)]
    assert "300 rows of the validation split" in tuning["validation"]


def test_held_out_rows_are_not_learned_from(fecam):
    noise = np.random.default_rng(0).normal(size=(200, 64))
    labels = np.arange(200) % 10
    write_npz("a.npz", X_train=noise, y_train=labels, X_test=noise, y_test=labels)
    fecam("import a.npz")
    assert max(accuracies(fecam)) < 50  # any row that was learned from would be recognized


def test_the_test_split_and_the_later_tasks_are_never_read(fecam, imported):
    before, data = accuracies(fecam), blobs()
    later = data["y_train"] >= 5
    data["X_train"][later] = np.random.default_rng(0).random(data["X_train"][later].shape)
    write_npz("b.npz", **data)
    fecam("import b.npz --force")
    flip_a_bit(imported / "features/test.h5", "features")
    files = snapshot(imported)
    assert accuracies(fecam) == before
    assert max(accuracies(fecam, f"{GRID} --all-tasks")) < min(before)
    assert snapshot(imported) == files


def test_moments_are_measured_once_for_all_shrinkages(fecam, imported, monkeypatch):
    measured, measure = [], protocol.measure
    monkeypatch.setattr(protocol, "measure", lambda n, *a: measured.append(n) or measure(n, *a))
    assert len(accuracies(fecam, "--gamma1 1,2,3,4,5 --gamma2 0,1 --tukey 0.5,off")) == 20
    assert len(measured) == 2 * 5


def test_the_advised_command_fits_the_best_settings(fecam, imported):
    fecam("fit")
    tuning = fecam("tune --json").json
    assert tuning["flags"] in fecam("tune").out
    fecam(shlex.join(shlex.split(tuning["command"])[1:]))
    assert fecam("evaluate --json").json["settings"].items() >= tuning["best"].items()


def test_settings_that_cannot_be_fitted_stay_in_the_grid(fecam, imported):
    good, bad = fecam("tune --gamma1 1 --gamma2 0,1e6 --json").json["grid"]
    assert (good["error"], bad["accuracy"]) == (None, None)
    assert "not positive definite" in bad["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gamma1 1,x", "values with commas"),
        ("--gamma1 1,-1", "from 0 up"),
        ("--method ncm --gamma1 1,2", "no effect"),
        ("--method fecam-pooled", "no shrinkage to tune"),
        ("--init-cls 1", "--all-tasks"),
    ],
)
def test_a_grid_that_decides_nothing_is_refused(fecam, imported, flags, message):
    assert message in fecam(f"tune {flags}", status=2).err
