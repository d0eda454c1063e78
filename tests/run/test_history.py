"""`undo` names what it takes back, and `redo` takes that back."""

import re
from pathlib import Path

import pytest

from fecam_cli.run import history
from tests.layouts import write_class_folders
from tests.material import snapshot


def present_files():
    return {k: v for k, v in snapshot("fecam-run").items() if "undo-history" not in k}


def test_an_undo_that_removes_the_classifier_is_taken_back(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    before = present_files()
    fecam("add photos")
    notes = fecam("undo").err
    assert "the adding of 60 " in notes
    assert "`fecam redo`" in notes
    assert present_files() == {}
    fecam("redo")
    assert present_files() == before


def test_undo_and_redo_walk_through_every_kind_of_step(fecam, photos, tiny):
    write_class_folders(Path("spare"), ["gnu", "hen"], 3, seed=1)
    fecam(f"add --label hen spare/hen {tiny} --run-dir other")
    fecam(f"run --dataset photos {tiny}")
    states = [present_files()]
    for line in (
        "add --label gnu spare/gnu",
        "remove --label gnu spare/gnu/000.png",
        "rename cat lion",
        "combine other",
        "extract --img-size 16 --force",
        "fit --force",
    ):
        fecam(line)
        states.append(present_files())
    for _ in range(2):
        for state in states[-2::-1]:
            fecam("undo")
            assert present_files() == state
        fecam("undo", status=1)
        for state in states[1:]:
            fecam("redo")
            assert present_files() == state
        fecam("redo", status=1)


@pytest.mark.parametrize(("line", "status"), [("rename dog wolf", 1), ("add photos", 0)])
def test_only_a_new_step_ends_redo(fecam, photos, tiny, line, status):
    fecam(f"add photos {tiny}")
    fecam("rename cat lion")
    fecam("undo")
    fecam(line)
    fecam("redo", status)


def test_a_class_returns_to_the_features_when_its_renaming_is_taken_back(fecam, photos, tiny):
    before = fecam(f"run --dataset photos {tiny} --json").json["steps"]
    fecam("rename cat lion")
    fecam("extract --force")
    fecam("undo")
    assert fecam("run --json").json["steps"] == before


def test_undo_and_redo_say_that_a_later_fit_goes_too(fecam, photos, tiny):
    fecam(f"run --dataset photos {tiny} --gamma1 5")
    fecam("add --label gnu photos/cat/000.png")
    assert "warning" not in fecam("undo").err + fecam("redo").err
    fecam("fit --gamma1 9 --force")
    assert re.search(r"it had .*γ 9.*now has .*γ 5", fecam("undo").err)
    assert re.search(r"it had .*γ 5.*now has .*γ 9", fecam("redo").err)


def test_after_the_first_add_is_undone_the_advice_is_to_redo_it(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("undo")
    assert fecam("status --json").json["next"] == "fecam redo"
    assert "`fecam redo`" in fecam("rename cat lion", status=1).err


@pytest.mark.slow
def test_the_only_copy_of_the_classifiers_network_stays_in_the_history(fecam, photos, monkeypatch):
    fecam("run --dataset photos --backbone test_resnet --epochs 1 --no-amp")
    before = present_files()
    fecam("train-base --epochs 2 --force")
    monkeypatch.setattr(history, "MAX_BYTES", 0)
    fecam("rename cat lion")
    fecam("undo")
    fecam("undo")
    assert present_files() == before


def test_a_history_that_links_out_of_the_run_is_refused(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    Path("fecam-run/undo-history").rename("elsewhere")
    Path("fecam-run/undo-history").symlink_to(Path("elsewhere").resolve())
    assert "replace the link" in fecam("rename cat lion", status=1).err
    assert "elsewhere, which is left as it is" in fecam("forget cat").err
