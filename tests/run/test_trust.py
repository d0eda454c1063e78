"""Confidence, "unknown", and what `add` and `evaluate FOLDER` say of a classifier."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from bs4 import BeautifulSoup
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli import FeCAM
from fecam_cli.settings import METHODS
from tests.layouts import write_class_folders
from tests.material import ROOT, blobs


@pytest.fixture
def foreign(tmp_path):
    """A chequerboard, which is like none of the noisy colours of `photos`."""
    board = (np.indices((32, 32)).sum(axis=0) % 2 * 255).astype(np.uint8)
    Image.fromarray(board).save(tmp_path / "board.png")
    return tmp_path / "board.png"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("signed", [False, True])
def test_right_answers_are_surer_and_foreign_rows_are_unknown(method, signed):
    data = blobs(signed=signed, width=32)
    model = FeCAM(method).fit(data["X_train"], data["y_train"])
    x, foreign = data["X_test"], 50 * np.eye(32, dtype=np.float32) + 1e-3
    chances = model.predict_proba(x)
    assert_allclose(chances.sum(axis=1), 1)
    assert (model.classes_[chances.argmax(axis=1)] == model.predict(x)).all()
    between = (x + x[::-1]) / 2
    assert chances.max(axis=1).mean() > model.predict_proba(between).max(axis=1).mean()
    assert (model.score_samples(x) > -1).mean() > 0.95
    assert model.score_samples(foreign).mean() < model.score_samples(x).min()


def test_confidence_follows_the_classes_and_not_the_way_they_came():
    data = blobs()
    x, y, queries = data["X_train"].astype(float), data["y_train"], data["X_test"]
    grown = FeCAM("fecam-pooled").fit(x[y > 5], y[y > 5])
    grown.predict_proba(queries)
    grown.partial_fit(x[y <= 5][:9], y[y <= 5][:9]).partial_fit(x[y <= 5][9:], y[y <= 5][9:])
    clean = FeCAM("fecam-pooled").fit(x[y != 7], y[y != 7])
    assert_allclose(grown.forget(7).predict_proba(queries), clean.predict_proba(queries), atol=1e-4)
    assert_allclose(grown.score_samples(queries), clean.score_samples(queries), rtol=1e-4)


@pytest.mark.parametrize("sizes", [[1], [1, 1], [5], [1, 30], [30]])
@pytest.mark.parametrize("settings", [{}, {"tukey": 0}, {"tukey": -0.5}, {"rank": 2}])
def test_the_smallest_classifiers_give_finite_answers(sizes, settings):
    x = np.random.default_rng(0).random((sum(sizes), 24)) + 0.1
    model = FeCAM("fecam-pooled", **settings).fit(x, np.repeat(range(len(sizes)), sizes))
    assert_allclose(model.predict_proba(x).sum(axis=1), 1)
    assert (model.score_samples(x) > -1).mean() > 0.9


@pytest.mark.slow
def test_predict_and_the_export_flag_a_foreign_image_as_strictly_as_asked(
    fecam, photos, tiny, foreign
):
    fecam(f"add photos {tiny}")
    paths = [photos / "cat/000.png", foreign]

    def predicted(flags=""):
        return fecam(f"predict {paths[0]} {paths[1]} --json {flags}").json

    known, other = predicted()
    assert (known["label"], known["unknown"], other["unknown"]) == ("cat", False, True)
    assert known["confidence"] == known["top"][0]["confidence"] > 0.9
    assert [each["unknown"] for each in predicted("--strictness 0")] == [False, False]
    assert [each["unknown"] for each in predicted("--strictness 1000")] == [True, True]
    assert "like none of the classes" in fecam(f"predict {foreign}").out

    fecam("export model.onnx")
    images = np.float32([Image.open(path).convert("RGB") for path in paths]).transpose(0, 3, 1, 2)
    _, labels, confidence, unknown = onnxruntime.InferenceSession("model.onnx").run(
        None, {"images": images / 255}
    )
    assert (labels[0], unknown.tolist()) == ("cat", [False, True])
    assert_allclose(confidence, [known["confidence"], other["confidence"]], atol=2e-3)


def test_a_run_of_the_first_release_gets_both_from_its_moments(fecam):
    shutil.unpack_archive(ROOT / "tests/formats/v1.zip", ".")
    (answer,) = fecam("predict query.png --json").json
    assert 0 < answer["confidence"] <= 1
    assert fecam("predict query.png --json --strictness 1000").json[0]["unknown"]


def test_add_says_what_to_expect_and_points_at_a_wrong_label(fecam, photos, tiny):
    (photos / "dog/009.png").rename(photos / "cat/wrong.png")
    write_class_folders(Path("lone"), "abcdefg", 1)
    Path("lone/g").rename(photos / "gnu")
    rows = {each["label"]: each for each in fecam(f"add photos {tiny} --json").json}
    assert rows["cat"]["suspects"] == [{"path": "photos/cat/wrong.png", "looks_like": "dog"}]
    assert (rows["cat"]["confused_with"], rows["cat"]["tested"]) == ({"dog": 1}, 11)
    assert (rows["ant"]["accuracy"], rows["gnu"]["accuracy"]) == (100, None)
    assert sum(len(each["suspects"]) for each in rows.values()) == 1

    out = fecam("add --label bee photos/ant/000.png").out  # against the earlier classes
    assert all(text in out for text in ("Expected accuracy: 0%", "too few", "ant/000.png"))
    assert re.search(r"bee +11\n", fecam("status").out)
    assert "taken together" in fecam("add --label hen photos/eel").out


def test_only_the_nearest_of_many_earlier_classes_are_fitted_again(
    fecam, photos, tiny, monkeypatch
):
    monkeypatch.setattr("fecam_cli.evaluation.cross_validation.MOST_RIVALS", 1)
    fecam(f"add photos {tiny}")
    (row,) = fecam("add --label ant photos/eel/000.png --json").json
    assert row["suspects"][0]["looks_like"] == "eel"


@pytest.mark.slow
def test_the_report_of_a_folder_shows_its_mistakes(fecam, photos, tiny, foreign):
    fecam(f"add photos {tiny}")
    write_class_folders(Path("new"), ["ant", "bee", "cat"], 4, seed=1)
    Path("new/bee/000.png").rename("new/cat/<b>.png")
    Path("new/board").mkdir()
    foreign.rename("new/board/0.png")
    result = fecam("evaluate new --report --json").json
    assert [(m["path"], m["label"], m["predicted"]) for m in result["mistakes"]] == [
        ("cat/<b>.png", "cat", "bee")
    ]
    assert result["unknowns"] == {
        "known_images": 12,
        "refused": 0,
        "foreign_images": 1,
        "caught": 1,
    }
    page = BeautifulSoup(Path("fecam-run/report.html").read_text(), "html.parser")
    (picture,) = page.select(".gallery img")
    assert (picture["alt"], picture["src"][:16]) == ("cat/<b>.png", "data:image/jpeg;")
    cells = [[cell.text for cell in row.select("td")] for row in page.select(".matrix tbody tr")]
    assert cells == [["4", "", ""], ["", "3", ""], ["", "1", "4"]]
    assert "1 of the 1 image of classes that were not taught" in fecam("evaluate new").out


def test_status_counts_the_samples_of_imported_features(fecam, imported):
    fecam("fit --shots 3 --class-order natural")
    assert list(fecam("status --json").json["images"].values()) == [30] * 5 + [3] * 5
    shutil.rmtree(imported / "features")
    assert list(fecam("status --json").json["images"].values()) == [30] * 5 + [3] * 5
