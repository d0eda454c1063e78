"""Scripts, runs and pickles of every release work in this one. See tests/formats/record.py."""

import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.formats import record

ARCHIVES = sorted(record.HERE.glob("release-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def expected(request, fecam):
    shutil.unpack_archive(request.param, ".")
    record.place_backbones()
    return json.loads(Path("expected.json").read_text())


def test_every_command_and_flag_is_still_there(expected):
    assert expected["flags"].items() <= record.flags().items()


@pytest.mark.slow
def test_every_json_key_and_csv_column_is_still_there(expected):
    now = record.outputs()
    for line, then in expected["outputs"].items():
        assert set(then["keys"]) <= set(now[line]["keys"]), line
        assert then["csv"] == now[line]["csv"][: len(then["csv"])], line


@pytest.mark.slow
@pytest.mark.parametrize("run", record.RUNS)
def test_a_run_gives_its_distances_again_after_add_and_undo(fecam, expected, run):
    assert record.predictions(run) == pytest.approx(expected[run], rel=1e-3)
    (fox,) = fecam(f"add --label fox spare/fox spare/gnu --json --run-dir {run}").json
    assert (fox["added"], fox["repeated"]) == (5, 5)
    assert record.predictions(run) != pytest.approx(expected[run], rel=1e-3)
    fecam(f"undo --run-dir {run}")
    assert record.predictions(run) == pytest.approx(expected[run], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("features", ["kept", "deleted"])
def test_what_was_added_or_forgotten_stays_so_when_the_images_are_read_again(
    fecam, expected, features
):
    if features == "deleted":
        shutil.rmtree("edited/features")
    assert "Wrote edited/features" in fecam("run --run-dir edited").err  # unpacking changed times
    assert record.predictions("edited") == pytest.approx(expected["edited"], rel=1e-3)


def test_run_leaves_a_classifier_that_was_made_by_add_alone(fecam, expected):
    fecam("run --run-dir added", status=1)
    assert record.predictions("added") == pytest.approx(expected["added"], rel=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_estimators_predict_learn_and_pickle_again(expected):
    *models, unfitted = pickle.loads(Path("estimators.pickle").read_bytes())
    x = pd.DataFrame(expected["estimators"]["x"])
    for model, scores in zip(models, expected["estimators"]["scores"], strict=True):
        assert_allclose(model.decision_function(x), scores, rtol=1e-5)
        assert_allclose(pickle.loads(pickle.dumps(model)).decision_function(x), scores, rtol=1e-5)
        again = pickle.loads(pickle.dumps(model.partial_fit(x[:3], ["d"] * 3)))
        assert again.classes_.tolist() == list("abcd")
        assert again.feature_names_in_.tolist() == list(x)
    assert unfitted.fit(x, [0, 1] * 21).get_params()["gamma1"] == 2
