import csv
import io
import json
import shutil
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli.settings import METHODS
from fecam_cli.store.stats import StatsFile, write_stats
from tests.graphs import write_convolution
from tests.layouts import write_class_folders
from tests.material import contents, snapshot

pytestmark = pytest.mark.slow


def table(fecam, flags=""):
    """The distance from each query to each class."""
    predictions = fecam(f"predict queries --json --top 99 {flags}").json
    return {(p["path"], c["label"]): c["distance"] for p in predictions for c in p["top"]}


@pytest.fixture
def queries(tmp_path):
    return write_class_folders(tmp_path / "queries", ["ant", "bee", "cat", "dog"], 2, seed=1)


def test_add_delete_add_predict_forget_export_and_run_the_export(fecam, photos, queries, tiny):
    import onnxruntime

    for name in ("dog", "eel", "fox"):
        shutil.move(photos / name, name)
    fecam(f"add photos {tiny}")
    shutil.rmtree(photos)
    fecam("add --label dog dog")
    predictions = fecam("predict queries --json").json
    assert [p["label"] for p in predictions] == [Path(p["path"]).parent.name for p in predictions]
    assert fecam("evaluate queries --json").json["last_accuracy"] == 100

    fecam("forget bee")
    fecam("export model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    assert names == ["ant", "cat", "dog"]
    predictions, expected = fecam("predict queries --json").json, table(fecam)
    pixels = np.stack([np.asarray(Image.open(p["path"])) for p in predictions])
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    distances, labels = session.run(["distances", "labels"], {"images": images})
    assert labels.tolist() == [p["label"] for p in predictions]
    assert_allclose(
        distances, [[expected[p["path"], n] for n in names] for p in predictions], rtol=1e-3
    )


@pytest.mark.parametrize("flags", [*(f"--method {m}" for m in METHODS), "--recipe vit"])
def test_the_exported_graph_is_the_classifier_of_every_method(fecam, tmp_path, flags):
    import onnxruntime

    for name, count in (("few", 3), ("many", 30), ("one", 1)):
        write_class_folders(tmp_path / "mixed", [name], count, seed=count)
    fecam(f"add mixed {write_convolution()} {flags}")
    fecam("export model.onnx")
    files = [min((tmp_path / "mixed" / name).iterdir()) for name in ("few", "many")]
    predictions = fecam(f"predict {files[0]} {files[1]} --json").json
    expected = [
        [c["distance"] for c in sorted(p["top"], key=lambda c: c["label"])] for p in predictions
    ]
    images = np.stack([Image.open(file) for file in files]).transpose(0, 3, 1, 2) / np.float32(255)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["distances"], {"images": images})
    assert_allclose(found, expected, rtol=1e-3)


def test_the_order_and_the_batches_of_adding_do_not_matter(fecam, photos, queries, tiny):
    assert "fecam-pooled" in fecam(f"add photos {tiny} --run-dir whole --verbose").err
    for folder in sorted(photos.iterdir(), reverse=True):
        files = sorted(map(str, folder.iterdir()))
        for some in (files[:1], files[1:]):
            fecam(f"add --label {folder.name} {' '.join(some)} {tiny}")
    assert table(fecam) == pytest.approx(table(fecam, "--run-dir whole"), rel=1e-3)


def test_the_same_image_is_not_counted_twice(fecam, photos, tiny):
    first = min((photos / "ant").iterdir())
    Image.open(first).save(photos / "ant/again.BMP")
    ant = fecam(f"add photos {tiny} --json").json[0]
    assert {key: ant[key] for key in ("label", "added", "repeated", "total")} == {
        "label": "ant",
        "added": 10,
        "repeated": 1,
        "total": 10,
    }
    before = snapshot("fecam-run")
    assert "is current" in fecam("add photos").err
    assert snapshot("fecam-run") == before
    assert "also in 'ant'" in fecam(f"add --label bee {first}").err


def test_adding_to_a_fitted_run_keeps_its_method_and_knows_its_images(fecam, photos, tiny):
    shutil.move(photos / "fox", "fox")
    fecam(f"run --dataset photos {tiny}")
    assert fecam("add --label ant photos/ant --json").json[0]["repeated"] == 8
    fecam("add --label fox fox")
    result = fecam("evaluate --json").json
    assert (result["method"], result["tasks"][-1]) == ("fecam", ["fox"])
    assert "would lose the added images" in fecam("fit --tukey off", status=1).err
    fecam("fit --force --method fecam-pooled")
    assert {p["label"] for p in fecam("predict fox --json").json} == {"fox"}


@pytest.mark.parametrize("method", ["fecam", "fecam-common", "fecam-pooled"])
def test_forgetting_leaves_the_classifier_that_never_had_the_class(fecam, photos, tiny, method):
    shutil.move(photos / "fox", "fox")
    for run in ("never", "fecam-run"):
        fecam(f"add photos {tiny} --method {method} --run-dir {run}")
    fecam("add --label fox fox")
    fecam("forget fox")
    assert contents("fecam-run/stats.h5") == contents("never/stats.h5")


def test_forgetting_leaves_no_trace_in_the_run(fecam, photos, tiny):
    (photos / "eel").rename(photos / "secretive")
    (photos / "secretive/torn.png").write_bytes(b"")
    fecam(f"run --dataset photos {tiny} --shots 4 --skip-broken --report")
    fecam("compare --methods ncm --report")
    rows = contents("fecam-run/features/test.h5")["features"][-96 * 4 :]
    fecam("forget secretive")
    assert not [
        p for p, data in snapshot("fecam-run").items() if b"secretive" in data or rows in data
    ]
    assert fecam("run --json").json["steps"][-1]["classes"] == 5


def test_forgetting_says_what_a_trained_backbone_keeps(fecam, photos):
    fecam("run --dataset photos --backbone test_resnet --epochs 1 --class-order natural --no-amp")
    assert "was trained on 'ant'" in fecam("forget ant").err
    assert not [path for path, data in snapshot("fecam-run").items() if b'"ant' in data]
    assert fecam("predict photos/cat --json").json[0]["label"] == "cat"


def test_forgetting_the_last_class_empties_the_run(fecam, photos, tiny):
    fecam(f"add --label cat photos/cat {tiny}")
    assert "did you mean 'cat'" in fecam("forget cot", status=1).err
    fecam("forget cat")
    assert list(snapshot("fecam-run")) == ["fecam-run/forgotten.json"]  # a digest, and no name


def test_composed_and_decomposed_names_are_one_class(fecam, photos, tiny):
    fecam(f"add --label 'café 猫' photos/cat {tiny}")
    decomposed = unicodedata.normalize("NFD", "café 猫")
    assert fecam(f"add --label '{decomposed}' photos/dog --json").json[0]["total"] == 20


def test_nested_folders_are_classes_of_their_own(fecam, tmp_path, tiny):
    write_class_folders(tmp_path / "pets", ["dogs/pug", "dogs/other", "cats/other"], 2)
    labels = {each["label"] for each in fecam(f"add pets {tiny} --json").json}
    assert labels == {"dogs/pug", "dogs/other", "cats/other"}
    assert "one after the other" in fecam("add pets/dogs pets/cats", status=2).err


def test_a_broken_photo_changes_nothing_unless_it_is_skipped(fecam, photos, tiny):
    (photos / "cat/torn.jpg").write_bytes(b"")
    assert "torn.jpg" in fecam(f"add photos {tiny}", status=1).err
    assert not snapshot("fecam-run")
    assert "skipped 1 broken image" in fecam(f"add photos {tiny} --skip-broken").err
    assert len(fecam("predict photos/cat --skip-broken --json").json) == 10


def test_predictions_come_as_csv(fecam, photos, queries, tiny):
    fecam(f"add photos {tiny}")
    rows = list(csv.DictReader(io.StringIO(fecam("predict queries/cat --csv --top 2").out)))
    assert [(row["rank"], row["label"] == "cat") for row in rows] == [("1", True), ("2", False)] * 2


def test_photos_need_the_network_that_the_classifier_was_made_with(
    fecam, photos, tiny, tiny_weights
):
    shutil.copy(tiny_weights, "own.safetensors")
    fecam(f"add photos {tiny} --checkpoint own.safetensors")
    assert "another network" in fecam("add photos --backbone resnet18", status=1).err
    Path("own.safetensors").unlink()
    assert "--checkpoint" in fecam("predict photos/cat", status=1).err
    fecam(f"predict photos/cat --checkpoint {tiny_weights}")


def test_imported_features_cannot_read_photos(fecam, imported, photos):
    fecam("fit")
    for line in ("add photos", "predict photos", "export model.onnx"):
        assert "imported features" in fecam(line, status=1).err


def test_export_says_how_to_install_its_extra(fecam, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[onnx]"' in fecam("export model.onnx", status=1).err


def test_status_never_advises_a_refit_that_would_lose_photos(fecam, imported, photos, tiny):
    fecam(f"add photos {tiny}")
    status = fecam("status --json").json
    assert "would lose the added images" in status["stages"]["fit"]["detail"]
    assert status["next"] is None


def test_forgetting_spares_a_linked_store_and_is_noticed_by_runs_that_share_its_own(
    fecam, imported
):
    Path("linked").mkdir()
    Path("linked/features").symlink_to((imported / "features").resolve())
    for run in ("linked", imported):
        fecam(f"fit --run-dir {run}")
    before = snapshot(imported)
    assert "left as it is" in fecam("forget 3 --run-dir linked").err
    assert snapshot(imported) == before
    fecam("forget 4/")
    fecam("evaluate")
    assert "other features" in fecam("evaluate --run-dir linked", status=1).err


def test_what_add_merges_or_leaves_out_is_said(fecam, photos, tiny):
    (photos / "cat/raw.dng").write_bytes(b"")
    notes = fecam(f"add --label animal photos {tiny}").err
    assert "photos/ant" in notes
    assert "raw.dng" in notes
    for image in (photos / "fox").iterdir():
        image.write_bytes(b"")
    assert "can be read: 'fox'" in fecam("add photos --skip-broken").err


def test_a_folder_is_scored_by_class_with_a_warning_for_learned_images(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    outcome = fecam("evaluate photos --json")
    assert "learned from 60 of these 60" in outcome.err
    assert outcome.json["per_class"][0] == {"label": "ant", "samples": 10, "accuracy": 100}
    assert "Accuracy on all 60 images" in fecam("evaluate photos").out


def test_a_file_that_grew_by_adds_has_what_a_rewrite_has(fecam, photos, tiny):
    fecam(f"run --dataset photos {tiny}")
    write_class_folders(Path("more"), ["ant", "gnu"], 4, seed=1)
    write_class_folders(Path("most"), ["ant", "gnu"], 4, seed=2)
    fecam("add more")
    fecam("add most")
    with StatsFile(Path("fecam-run/stats.h5")) as stats:
        write_stats(Path("whole.h5"), stats.header, replace(stats.classifier, models={}))
    assert contents("fecam-run/stats.h5") == contents("whole.h5")
