"""Against the results of the FeCAM authors' code."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli.classifier import moments
from tests import literal
from tests.material import distances

pytestmark = pytest.mark.slow

TASKS = "--init-cls 10 --increment 5 --class-order natural"
CASES = {
    "resnet": {
        "d_fecam": TASKS,
        "d_common": f"{TASKS} --method fecam-common",
        "d_diagonal": f"{TASKS} --method fecam-diagonal",
        "d_ncm_tukey": f"{TASKS} --method ncm --tukey 0.5",
        "d_ncm": f"{TASKS} --method ncm",
        "d_no_tukey": f"{TASKS} --tukey off",
        "d_no_normalization": f"{TASKS} --normalize none",
        "d_shrinkage_only": f"{TASKS} --tukey off --normalize none",
    },
    "vit": {"d_fecam": TASKS},
    "domain": {
        "d_pooled_moments": "--scenario domain",
        "d_halves": "--scenario domain --merge halves",
    },
}


@pytest.mark.parametrize("low_rank", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_distances_match_the_reference(fecam, shared, monkeypatch, name, low_rank):
    monkeypatch.setattr(moments, "is_few", lambda *_: low_rank)
    # Fitting the confidence changes no distance, and would take most of the time.
    monkeypatch.setattr("fecam_cli.run.stages.fit.calibration_rows", lambda *_: None)
    file = shared / "conformance" / f"{name}.npz"
    reference = np.load(file)
    assert {key for key in reference if key.startswith("d_")} == set(CASES[name])
    fecam(f"import {file}")
    for array, flags in CASES[name].items():
        fecam(f"fit --features fecam-run/features --run-dir {array} {flags}")
        ours = distances(fecam, f"--run-dir {array}")
        assert_allclose(ours, reference[array], rtol=1e-3, err_msg=array)


def test_the_printed_algorithm_is_matched_on_real_features(fecam, shared):
    file = shared / "conformance" / "resnet.npz"
    data = np.load(file)
    fecam(f"import {file}")
    fecam("fit --recipe algorithm1")
    expected = literal.algorithm1(data["X_train"], data["y_train"], data["X_test"])
    assert_allclose(distances(fecam), expected, rtol=1e-3)


def test_the_full_vit_features_give_the_reference_curve(fecam, shared):
    curve = json.loads((shared / "conformance" / "curves.json").read_text())["vit"]
    subprocess.run(
        [sys.executable, shared / "tools/cifar100.py", "features", "vit.npz"], check=True
    )
    fecam("import vit.npz")
    fecam(f"fit {curve['flags']}")
    ours = [step["accuracy"] for step in fecam("evaluate --json").json["steps"]]
    assert_allclose(ours, curve["accuracy"], atol=curve["tolerance"])
