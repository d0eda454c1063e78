"""Confidence, "unknown", and what `add` and `evaluate FOLDER` say of a classifier."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from bs4 import BeautifulSoup
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli import FeCAM
from fecam_cli.settings import METHODS
from fecam_cli.store.stats import StatsFile
from tests.layouts import write_class_folders, write_images, write_stripes
from tests.material import ROOT, blobs, files_with, write_npz

pytestmark = pytest.mark.slow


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
    assert (model.predict_confidence(x) <= chances.max(axis=1) + 1e-9).all()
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
    assert (known["novelty"] < 1 < other["novelty"], other["confidence"] < 0.1) == (True, True)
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


@pytest.mark.parametrize("method", ["fecam", "fecam-pooled"])
@pytest.mark.parametrize("shots", [10, 100])
def test_unseen_classes_of_cifar_are_caught_and_seldom_sure(shared, tmp_path, method, shots):
    tool = [sys.executable, shared / "tools/cifar100.py", "features", tmp_path / "vit.npz"]
    subprocess.run(tool, check=True)
    with np.load(tmp_path / "vit.npz") as data:
        x, y = data["X_train"], data["y_train"]
    place = (
        np.arange(len(y)) % 500
    )  # like images lie together in a class, so take them from all of it
    is_taught, is_asked = place % (500 // shots) == 0, place % 25 == 1
    known, model = np.random.RandomState(1993).permutation(100)[:50], FeCAM(method)
    for step in np.split(known, 2):
        rows = is_taught & np.isin(y, step)
        model.partial_fit(x[rows], y[rows])
    x, y, is_known = x[is_asked], y[is_asked], np.isin(y[is_asked], known)
    unknown, confidence = model.score_samples(x) < -1, model.predict_confidence(x)
    assert unknown[is_known].mean() <= 0.08
    assert unknown[~is_known].mean() >= 0.35
    assert (confidence[~is_known] > 0.9).mean() <= 0.1
    assert (confidence[model.predict(x) == y] > 0.9).mean() >= 0.5
    assert confidence[unknown].max() <= 0.5


def test_a_saved_model_keeps_its_confidence_and_none_of_its_rows(tmp_path):
    data = blobs()
    model = FeCAM("fecam-pooled").fit(data["X_train"], data["y_train"])
    model.save(tmp_path / "stats.h5")
    loaded = FeCAM.load(tmp_path / "stats.h5")
    assert_allclose(*(m.predict_confidence(data["X_test"]) for m in (loaded, model)), rtol=1e-6)
    assert files_with(tmp_path, *(row.tobytes() for row in data["X_train"])) == []
    assert not any(row.tobytes() in pickle.dumps(model) for row in data["X_train"][:5])


def test_near_twins_are_held_out_together(fecam, tiny):
    """Each class has five random colours, shot four times each, so there is nothing to learn."""
    rng = np.random.default_rng(0)
    colours = rng.permutation(216)
    for shot, view, label in product(range(4), range(5), range(4)):
        write_images([Path(f"bursts/c{label}/{shot}-{view}.png")], colours[5 * label + view], rng)
    rows = fecam(f"add bursts {tiny} --json").json
    assert np.mean([each["accuracy"] for each in rows]) < 55


def test_add_names_small_and_indistinct_classes_and_the_earlier_one_that_a_new_one_hurts(
    fecam, photos, tiny
):
    assert "unlikely to help" in fecam(f"add photos {tiny}").out
    write_class_folders(Path("more"), ["ant-like", "bee-like"], 10, seed=1)
    write_images([Path(f"more/lone/{k}.png") for k in range(2)], 40, np.random.default_rng(0))
    shutil.rmtree("more/bee-like")
    out = fecam("add more").out
    assert "'ant-like' with 'ant'" in out
    assert "Hard to tell apart: 'ant-like' and 'ant'" in out
    fecam("undo")
    Path("fecam-run/photos.h5").unlink()  # the means alone show the overlap
    like, lone = fecam("add more --json").json
    assert (like["overlaps"], lone["overlaps"], lone["needs_more"]) == (["ant"], [], True)


def test_add_says_when_improve_is_likely_to_help(fecam, stripes, tiny):
    assert "`fecam improve` is likely to help" in fecam(f"add stripes {tiny}").out


def test_the_printed_relabel_command_mends_a_suspect(fecam, photos, tiny):
    (photos / "dog/009.png").rename(photos / "cat/it's wrong.png")
    (command,) = re.findall(r"`fecam (relabel [^`]+)`", fecam(f"add photos {tiny}").out)
    fecam(command)
    assert set(fecam("status --json").json["images"].values()) == {10}


def test_counter_examples_make_their_like_unknown_and_change_no_label(fecam, tiny):
    def write_lookalikes(root, count, seed):
        """Write c4 and c5, which are a shade lighter and a shade darker than c1."""
        for name, shade in (("c4", 15), ("c5", -15)):
            files = [Path(root, name, f"{k}.png") for k in range(count)]
            write_images(files, 1, np.random.default_rng(seed))
            for file in files:
                Image.open(file).point(lambda level, shade=shade: level + shade).save(file)

    for root, count, seed in (("taught", 40, 0), ("new", 15, 1)):
        write_class_folders(Path(root), ["c0", "c1", "c2", "c3"], count, seed=seed)
    write_lookalikes("others", 40, seed=2)
    write_lookalikes("new", 15, seed=3)
    fecam(f"add taught {tiny}")
    before = fecam("predict new --json").json
    assert fecam("add --none others --json").json[0]["added"] == 80
    after = fecam("predict new --json").json
    assert [each["label"] for each in after] == [each["label"] for each in before]
    caught = [np.mean([each["unknown"] for each in rows[60:]]) for rows in (before, after)]
    assert caught[0] < 0.5 < 0.9 < caught[1]
    assert np.mean([each["unknown"] for each in after[:60]]) < 0.15
    assert "c4" not in fecam("status --json").json["classes"]

    assert "is current" in fecam("add --none others/c4").err
    assert "cannot also" in fecam("add --none taught/c0/000.png", status=1).err
    fecam("add --label c4 others/c4")
    assert fecam("status --json").json["counter_examples"] == 40
    fecam("remove --label c4 others/c4")
    fecam("remove --none others/c5")
    assert fecam("predict new --json").json == before


def test_counter_examples_need_classes_and_no_label(fecam, photos):
    assert "first teach" in fecam("add --none photos", status=1).err
    assert "not both" in fecam("add --none --label x photos", status=2).err
    assert not Path("fecam-run").exists()


def test_a_recorded_least_confidence_holds_wherever_the_run_answers(fecam, stripes, tiny, graphs):
    fecam(f"add stripes {tiny}")
    median = np.median([each["confidence"] for each in fecam("predict stripes/c2 --json").json])
    fecam(f"add stripes --min-confidence {median:.3f}")
    fecam("add --label c0 stripes/c1/000.png")
    fecam("add --none " + str(write_class_folders(Path("walls"), "a", 1)))
    answers = fecam("predict stripes/c2 walls --json").json
    expected = [each["novelty"] > 1 or each["confidence"] < round(median, 3) for each in answers]
    assert 0 < sum(expected[:-1]) < 40
    fecam("bundle handed-over")
    for flags in ("", "--run-dir handed-over"):
        found = fecam(f"predict stripes/c2 walls --json {flags}").json
        assert [each["unknown"] for each in found] == expected
    assert files_with("handed-over", str(stripes)) == []

    fecam("export model.onnx")
    images = np.float32([Image.open(each["path"]) for each in answers]).transpose(0, 3, 1, 2) / 255
    (unknown,) = onnxruntime.InferenceSession("model.onnx").run(["unknown"], {"images": images})
    assert unknown.tolist() == expected

    lenient = fecam("predict stripes/c2 walls --json --min-confidence 0").json
    assert [each["unknown"] for each in lenient] == [each["novelty"] > 1 for each in lenient]
    fecam("fit --min-confidence 0")
    assert fecam("predict stripes/c2 walls --json").json == lenient


def test_evaluate_counts_the_answers_at_each_confidence(fecam, stripes, tiny):
    write_stripes(Path("new"), 10, seed=1)
    shutil.rmtree(stripes / "c5")
    fecam(f"add stripes {tiny} --min-confidence 0.55")
    answers = fecam("predict new --json --min-confidence 0").json
    coverage = fecam("evaluate new --json").json["coverage"]
    assert [each["min_confidence"] for each in coverage] == [0, 0.5, 0.55, 0.7, 0.8, 0.9, 0.95]
    for level in coverage:
        sure = [
            a for a in answers if not a["unknown"] and a["confidence"] >= level["min_confidence"]
        ]
        folders = [Path(each["path"]).parent.name for each in sure]
        right = sum(folder == each["label"] for folder, each in zip(folders, sure, strict=True))
        assert (level["answered"], level["right"]) == (len(sure), right)
        assert level["foreign"] == folders.count("c5")
    assert "0.55 (in use)" in fecam("evaluate new").out


def test_a_folder_of_untaught_classes_alone_is_scored(fecam, photos, tiny, foreign):
    fecam(f"add photos {tiny}")
    Path("new/board").mkdir(parents=True)
    foreign.rename("new/board/0.png")
    assert "Called unknown: 1 of the 1 image" in fecam("evaluate new --report").out
    assert fecam("evaluate new --json").json["last_accuracy"] is None
    assert "Last check" not in fecam("status").out


def test_a_broken_file_gets_a_line_of_its_own(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    Path("bad.png").write_text("no image")
    out = fecam("predict bad.png photos/cat/000.png gone.png --jsonl --skip-broken").out
    bad, good, gone = map(json.loads, out.splitlines())
    assert (bad["path"], good["label"], gone["path"]) == ("bad.png", "cat", "gone.png")
    assert "damaged" in bad["error"]


def calibration(run_dir="fecam-run"):
    with StatsFile(Path(run_dir, "stats.h5")) as stats:
        return vars(stats.classifier.calibration)


def test_the_confidence_of_a_data_set_follows_a_new_method_and_a_forgotten_class(fecam, imported):
    fecam("fit --method fecam-pooled --class-order natural")
    fecam("fit --method fecam --force")
    fecam("forget 7")
    data = blobs()
    train, test = data["y_train"] != 7, data["y_test"] != 7
    rows = {"train": train, "test": test}
    write_npz("rest.npz", **{key: each[rows[key[2:]]] for key, each in data.items()})
    fecam("import rest.npz --run-dir clean")
    fecam("fit --class-order natural --init-cls 9 --run-dir clean")
    assert calibration() == pytest.approx(calibration("clean"), rel=1e-3)


def test_counter_examples_survive_a_fit_or_are_named_and_left_to_undo(fecam, photos, tiny, foreign):
    def count():
        return fecam("status --json").json["counter_examples"]

    fecam(f"run --dataset photos {tiny}")
    fecam(f"add --none {foreign}")
    fecam("fit --tukey off --force")
    assert count() == 1
    fecam("extract --img-size 16 --force")
    assert "1 counter-example" in fecam("fit", status=1).err
    fecam("fit --force")
    assert count() == 0
    fecam("undo")
    assert count() == 1


def test_a_relabelled_photo_stays_so_when_its_folder_is_added_again(fecam, photos, tiny):
    (photos / "dog/009.png").rename(photos / "cat/wrong.png")
    write_images([photos / "gnu/0.png"], 40, np.random.default_rng(0))
    fecam(f"add photos {tiny}")
    fecam("relabel photos/cat/wrong.png photos/gnu/0.png --label dog")
    sizes = fecam("status --json").json["images"]
    again = fecam("add photos").err
    assert ("cat/wrong.png" in again, "warning" in again) == (True, False)
    assert fecam("status --json").json["images"] == sizes
    assert fecam("add --label cat photos/cat/wrong.png --json").json[0]["added"] == 1


def test_no_photo_is_a_suspect_between_classes_that_cannot_be_told_apart(fecam, photos, tiny):
    for source, target in product(("ant", "bee"), repeat=2):
        for k in range(5) if source != target else ():
            (photos / source / f"00{k}.png").rename(photos / target / f"from-{source}-{k}.png")
    ant, bee, *_ = fecam(f"add photos {tiny} --json").json
    assert "bee" in ant["indistinct_from"]
    assert ant["suspects"] == bee["suspects"] == []


def test_a_change_of_the_least_confidence_is_a_step_of_its_own(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("fit --min-confidence 0.9")
    assert "--min-confidence" in fecam("undo").err
    status = fecam("status --json").json
    assert (status["min_confidence"], len(status["classes"])) == (None, 6)


def test_a_folder_that_differs_from_a_class_only_in_case_is_refused(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    write_class_folders(Path("new"), ["ant", "Bee"], 1, seed=1)
    for command in ("evaluate", "add"):
        assert "if 'Bee' is the class 'bee'" in fecam(f"{command} new", status=1).err
    fecam("add --label Bee new/Bee")
    assert [each["added"] for each in fecam("add new --json").json] == [0, 1]
