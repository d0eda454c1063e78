"""Nothing that was taught is lost or comes back unasked, and `undo` takes a step back."""

import os
import re
import shutil
from pathlib import Path

import h5py
import pytest

from fecam_cli.run import history
from tests.layouts import write_class_folders
from tests.material import distances, flip_a_bit, snapshot, type_advice

pytestmark = pytest.mark.slow

RUN = Path("fecam-run")
CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.fixture
def fitted(fecam, photos, tiny):
    write_class_folders(Path("spare"), ["gnu", "hen", "ant"], 4, seed=1)
    fecam(f"run --dataset photos {tiny}")


@pytest.fixture
def added(fecam, fitted):
    fecam("add --label gnu spare/gnu")


def classes(fecam):
    return sorted(fecam("status --json").json["classes"])


def test_a_deleted_store_is_made_again_from_the_images_that_the_classifier_names(fecam, added):
    before = distances(fecam)
    shutil.rmtree(RUN / "features")
    assert "digits" not in fecam("run").err
    assert (distances(fecam) == before).all()


def test_run_does_not_bring_the_digits_to_a_classifier_made_by_add(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    before = snapshot(RUN)
    assert "`fecam evaluate FOLDER`" in fecam("run --force", status=1).err
    assert snapshot(RUN) == before


@pytest.mark.parametrize("line", ["tukey = 'off'", "img_size = 16", "epochs = 1"])
def test_no_advice_is_given_that_would_drop_an_added_class(fecam, added, line):
    (RUN / "fecam.toml").write_text(line)
    while command := fecam("status --json").json["next"]:
        fecam(command.removeprefix("fecam "))
    assert classes(fecam) == [*CLASSES, "gnu"]
    assert "gnu" in fecam("run", status=1).err
    assert classes(fecam) == [*CLASSES, "gnu"]


def test_added_images_survive_a_refit_on_other_tasks(fecam, added):
    fecam("add --label ant spare/ant")
    before = distances(fecam)
    fecam("fit --increment 2 --force")
    assert distances(fecam) == pytest.approx(before, rel=1e-4)


def test_the_advice_of_a_replay_keeps_the_method(fecam, imported):
    fecam("fit --method fecam-pooled")
    type_advice(fecam, fecam("evaluate --tukey off", status=1).err)
    result = fecam("evaluate --json").json
    assert (result["method"], result["settings"]["tukey"]) == ("fecam-pooled", "off")


def test_a_damaged_model_is_derived_again_from_the_moments(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    before = fecam("predict photos/ant --json").json
    flip_a_bit(RUN / "stats.h5", "classes/0")
    type_advice(fecam, fecam("predict photos/ant", status=1).err)
    assert fecam("predict photos/ant --json").json == before


def test_a_damaged_imported_store_is_imported_again(fecam, imported):
    fecam("fit")
    before = distances(fecam)
    flip_a_bit(imported / "features/test.h5", "features")
    type_advice(fecam, fecam("evaluate --force", status=1).err)
    assert (distances(fecam) == before).all()


def test_a_chunk_of_zeros_is_found(fecam, imported):
    path = imported / "features/train.h5"
    with h5py.File(path) as file:
        chunk = file["features"].id.get_chunk_info(0)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes(chunk.size))
    assert "fails a checksum" in fecam("fit", status=1).err


@pytest.mark.parametrize("line", ["run", "run --force --img-size 16", "run --force --seed 1"])
def test_a_forgotten_class_stays_forgotten_until_it_is_added(fecam, fitted, photos, line):
    fecam("forget cat")
    os.utime(min((photos / "ant").iterdir()), (0, 0))
    fecam(line)
    assert "cat" not in classes(fecam)
    assert not any(b"cat/" in data or b'"cat"' in data for data in snapshot(RUN).values())
    fecam("add --label cat photos/cat")
    assert classes(fecam) == CLASSES


def test_undo_takes_back_each_add_in_turn(fecam, fitted):
    states = []
    for name in ("gnu", "ant"):
        states.append((RUN / "stats.h5").read_bytes())
        fecam(f"add --label {name} spare/{name}")
    assert "4 images to 'ant'" in fecam("status --json").json["undo"]
    while states:
        fecam("undo")
        assert (RUN / "stats.h5").read_bytes() == states.pop()
    assert "nothing to undo" in fecam("undo", status=1).err


@pytest.mark.parametrize("line", ["fit --tukey off", "run --img-size 16"])
def test_a_forced_step_names_what_goes_and_leaves_it_to_undo(fecam, added, line):
    before = distances(fecam)
    assert re.search("giving up .*'gnu'", fecam(f"{line} --force").err)
    assert classes(fecam) == CLASSES
    fecam("undo")
    assert (distances(fecam) == before).all()


def test_undo_gives_a_trained_backbone_back(fecam, photos):
    fecam("run --dataset photos --backbone test_resnet --epochs 1")
    before, weights = distances(fecam), (RUN / "backbone.safetensors").read_bytes()
    fecam("run --epochs 2 --force")
    fecam("undo")
    assert (RUN / "backbone.safetensors").read_bytes() == weights
    assert (distances(fecam) == before).all()


def test_a_run_that_was_only_fitted_keeps_no_history(fecam, fitted):
    for line in ("fit --force --tukey off", "run --force --img-size 16", "fit --force --seed 2"):
        fecam(line)
    assert not (RUN / "undo-history").exists()


@pytest.mark.parametrize(("bound", "value", "kept"), [("MAX_STEPS", 2, 2), ("MAX_BYTES", 1, 1)])
def test_history_is_bounded(fecam, fitted, monkeypatch, bound, value, kept):
    monkeypatch.setattr(history, bound, value)
    for file in sorted(Path("spare/gnu").iterdir()):
        fecam(f"add --label gnu {file}")
    for _ in range(kept):
        fecam("undo")
    fecam("undo", status=1)


def test_forget_empties_the_history_and_says_so(fecam, added):
    assert "no earlier step can be undone" in fecam("forget ant").err
    fecam("undo", status=1)


def test_history_is_copied_where_there_are_no_links(fecam, fitted, monkeypatch):
    def refuse(*_):
        raise PermissionError

    before = (RUN / "stats.h5").read_bytes()
    monkeypatch.setattr(os, "link", refuse)
    fecam("add --label gnu spare/gnu")
    fecam("undo")
    assert (RUN / "stats.h5").read_bytes() == before


@pytest.fixture
def trained(fecam, photos):
    write_class_folders(Path("spare"), ["gnu"], 4, seed=1)
    fecam("run --dataset photos --backbone test_resnet --epochs 1 --no-amp")
    fecam("add --label gnu spare/gnu")


def test_a_class_that_was_added_and_forgotten_does_not_return_from_a_data_set(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("forget cat")
    fecam("run --dataset photos")
    assert "cat" not in classes(fecam)


def test_forget_keeps_the_only_copy_of_the_classifiers_backbone(fecam, trained):
    fecam("train-base --force --epochs 2")
    assert "`fecam undo`" in fecam("predict spare", status=1).err
    assert "`fecam undo`" in fecam("forget cat", status=1).err
    fecam("undo")
    fecam("forget cat")
    assert fecam("predict spare --json").json[0]["label"] == "gnu"


def test_a_missing_backbone_of_added_images_is_replaced_only_by_force(fecam, trained):
    (RUN / "backbone.safetensors").unlink()
    stage = fecam("status --json").json["stages"]["train-base"]
    assert (stage["command"], "restore it" in stage["detail"]) == (None, True)
    fecam("run --epochs 2", status=1)
    assert not (RUN / "backbone.safetensors").exists()
    fecam("train-base --force")


def test_deleted_features_are_not_made_unfit_for_added_images_unasked(fecam, added):
    shutil.rmtree(RUN / "features")
    assert "would lose" in fecam("extract --img-size 16", status=1).err
    assert not (RUN / "features/train.h5").exists()


def test_a_deleted_classifier_comes_back_from_the_history(fecam, added):
    fecam("add --label hen spare/hen")
    (RUN / "stats.h5").unlink()
    fecam(fecam("status --json").json["next"].removeprefix("fecam "))
    assert "gnu" in classes(fecam)


def test_an_unreadable_classifier_is_kept_and_its_repair_names_the_cost(fecam, added):
    shutil.rmtree(RUN / "undo-history")
    (RUN / "stats.h5").write_bytes(damaged := b"\0" * 8 + (RUN / "stats.h5").read_bytes()[8:])
    error = fecam("fit", status=1).err
    assert "any added classes" in error
    type_advice(fecam, error)
    assert (RUN / "earlier-results/damaged-stats.h5").read_bytes() == damaged


def test_a_damaged_history_does_not_hide_the_status(fecam, added):
    (RUN / "undo-history/1/stats.h5").unlink()
    outcome = fecam("status --json")
    assert (outcome.json["undo"], "damaged" in outcome.err) == (None, True)
