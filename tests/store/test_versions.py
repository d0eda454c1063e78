"""What users stored with any release opens in this one. See tests/formats/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli import FeCAM
from fecam_cli.store import checkpoint, config, features, photo_index, stats
from tests.material import ROOT, distances

ARCHIVES = sorted((ROOT / "tests/formats").glob("v*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def expected(request, fecam):
    shutil.unpack_archive(request.param, ".")
    return {
        key: np.array(value) for key, value in json.loads(Path("expected.json").read_text()).items()
    }


def test_each_version_has_its_archive():
    newest = max(module.VERSION for module in (checkpoint, config, features, photo_index, stats))
    assert {path.stem.partition("-")[0] for path in ARCHIVES} == {
        f"v{n}" for n in range(1, newest + 1)
    }


def test_a_stored_run_is_current_and_gives_its_distances(fecam, expected):
    states = {name: each["state"] for name, each in fecam("status --json").json["stages"].items()}
    assert [states[name] for name in ("train-base", "extract", "fit")] == ["current"] * 2 + [
        "unfinished"
    ]
    assert_allclose(distances(fecam), expected["two tasks"], rtol=1e-4)


def test_a_stored_run_goes_on_learning(fecam, expected):
    fecam("fit")
    assert_allclose(distances(fecam), expected["all tasks"], rtol=1e-4)


def test_a_stored_backbone_gives_its_predictions(fecam, expected):
    top = fecam("predict query.png --json --device cpu").json[0]["top"]
    assert_allclose([each["distance"] for each in top], expected["query"], rtol=1e-2)


def test_stored_statistics_load_in_python(expected):
    scores = FeCAM.load("pooled.h5").decision_function(expected["features"])
    assert_allclose(-scores, expected["pooled"], rtol=1e-4)


def test_a_stored_run_of_photos_keeps_its_confidence_and_its_index(fecam):
    shutil.unpack_archive(ROOT / "tests/formats/v3.zip", ".")
    run = "--run-dir photos-run"
    (then,) = json.loads(Path("answers.json").read_text())
    (now,) = fecam(
        f"predict query.png --json {run} --checkpoint fecam-run/backbone.safetensors"
    ).json
    for key in ("confidence", "novelty"):
        assert now[key] == pytest.approx(then[key], rel=1e-2)
    status = fecam(f"status --json {run}").json
    assert (status["counter_examples"], status["min_confidence"]) == (1, 0.6)
    assert photo_index.read_index(Path("photos-run/photos.h5"))[1].features.shape[0] == 19
