"""`forget` leaves nothing of a class in any file of the run, and the class does not come back."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fecam_cli import Run
from fecam_cli.features.extraction import Extraction
from fecam_cli.run import editing
from fecam_cli.store.checkpoint import read_checkpoint
from fecam_cli.store.features import FeatureStore
from fecam_cli.training.probing import Probe
from tests.layouts import write_class_folders
from tests.material import files_with, snapshot

RUN = Path("fecam-run")
NAMES = ["antelope", "butterfly", "crocodile", "dormouse"]


@pytest.fixture
def data(fecam):
    write_class_folders(Path("data/train"), NAMES, 6)
    write_class_folders(Path("data/test"), NAMES, 2, seed=1)
    write_class_folders(Path("spare"), ["one", "two"], 2, seed=2)


def images(fecam):
    return fecam("status --json").json["images"]


def features_of(name):
    with FeatureStore(RUN / "features") as store:
        splits = (store.train, store.test)
        return [row.tobytes() for s in splits for row in s.features(s.samples.by_class[name])]


@pytest.mark.parametrize(
    ("edits", "last_name"),
    [
        (["rename antelope gazelle"], "gazelle"),
        (["rename antelope impala", "rename impala gazelle", "run --force --seed 3"], "gazelle"),
        (["add --label gazelle spare/one", "rename antelope gazelle --force"], "gazelle"),
        (["remove --label antelope data/train/antelope"], "antelope"),
        (["rename antelope gazelle", "remove --label gazelle data/train/antelope"], "gazelle"),
        (["rename antelope gazelle", "undo"], "antelope"),
        (["extract --force --shard 0/2", "rename antelope gazelle"], "gazelle"),
    ],
    ids=["renamed", "twice", "merged", "emptied", "both", "undone", "half extracted"],
)
@pytest.mark.slow
def test_no_file_holds_the_class_under_any_name_that_it_had(fecam, data, tiny, edits, last_name):
    fecam(f"run --dataset data {tiny}")
    rows = features_of("antelope")
    for line in edits:
        fecam(line)
    fecam(f"forget {last_name}")
    assert files_with(RUN, "antelope", "impala", "gazelle", *rows) == []
    for line in ("undo", "redo"):
        fecam(line, status=1)
    for line in ("run", "extract --force", "run"):
        fecam(line)
        assert sorted(images(fecam)) == NAMES[1:]
    assert files_with(RUN, "antelope", "impala", "gazelle", *rows) == []


@pytest.mark.parametrize("edit", ["undo", "remove --label gazelle spare/one"])
def test_a_class_that_only_the_history_holds_is_forgotten_too(fecam, data, tiny, edit):
    fecam(f"add data {tiny}")
    fecam("add --label gazelle spare/one")
    fecam(edit)
    fecam("forget gazelle")
    assert files_with(RUN, "gazelle") == []
    assert sorted(images(fecam)) == NAMES


def test_a_class_is_forgotten_from_a_run_that_has_no_classifier_yet(fecam, data, tiny):
    fecam(f"extract --dataset data {tiny}")
    fecam("forget antelope")
    assert files_with(RUN, "antelope") == []
    fecam("run")
    assert sorted(images(fecam)) == NAMES[1:]


def test_a_former_name_is_not_called_forgotten(fecam, data, tiny):
    fecam(f"run --dataset data {tiny}")
    fecam("rename antelope gazelle")
    before = snapshot(RUN)
    assert "'gazelle'" in fecam("forget antelope", status=1).err
    assert snapshot(RUN) == before


def test_a_new_class_with_the_former_name_stays(fecam, data, tiny):
    fecam(f"run --dataset data {tiny}")
    rows = features_of("antelope")
    fecam("rename antelope gazelle")
    fecam("add --label antelope spare/one")
    fecam("forget gazelle")
    assert files_with(RUN, "gazelle", "antelope/", *rows) == []
    fecam("run")
    assert images(fecam)["antelope"] == 2


def test_a_class_of_the_data_set_that_has_the_former_name_stays(fecam, data, tiny):
    fecam(f"run --dataset data {tiny} --class-order natural --task 0")
    fecam("add --label dormouse spare/one")
    fecam("rename dormouse gazelle")
    fecam("forget gazelle")
    fecam("run")
    assert images(fecam) == dict.fromkeys(NAMES, 6)


@pytest.mark.slow
def test_an_adapted_network_loses_the_name_and_the_head_and_says_what_it_keeps(
    fecam, tiny, monkeypatch
):
    scores = [50.0, 90.0]
    monkeypatch.setattr(Probe, "accuracy", lambda *_: scores.pop(0))
    write_class_folders(Path("photos"), NAMES, 26)
    fecam(f"add photos {tiny} --adapt --epochs 1")
    head = read_checkpoint(RUN / "backbone.safetensors")[1]["directions"]
    fecam("rename antelope gazelle")
    Path("photos").rename("moved")  # so that it cannot be adapted again
    assert "keeps what it learned" in fecam("forget gazelle").err
    Path("moved").rename("photos")
    assert files_with(RUN, "antelope", "gazelle", head[0].tobytes()) == []
    assert np.array_equal(
        read_checkpoint(RUN / "backbone.safetensors")[1]["directions"][1:], head[1:]
    )
    assert fecam("predict photos/butterfly/000.png --json").json[0]["label"] == "butterfly"
    fecam("add --label one photos/antelope")
    assert "trained on" not in fecam("forget one").err


def test_another_run_still_knows_that_the_backbone_saw_a_forgotten_class(fecam, data):
    fecam("run --dataset data --backbone test_resnet --epochs 1 --class-order natural --no-amp")
    fecam("forget butterfly")
    assert files_with(RUN, "butterfly") == []
    assert fecam("status --json").json["stages"]["train-base"]["state"] == "current"
    line = "run --checkpoint fecam-run/backbone.safetensors --init-cls 1 --run-dir other"
    assert "leak" in fecam(line, status=1).err


@pytest.mark.parametrize("renamed_in", [None, "fecam-run", "copy"])
def test_combining_an_earlier_copy_does_not_bring_the_photos_back(fecam, data, tiny, renamed_in):
    fecam(f"add data {tiny}")
    shutil.copytree(RUN, "copy")
    fecam("add --label emu spare/two --run-dir copy")
    if renamed_in:
        fecam(f"rename antelope gazelle --run-dir {renamed_in}")
    name = "gazelle" if renamed_in == "fecam-run" else "antelope"
    fecam(f"forget {name}")
    fecam(f"add --label {name} spare/one/000.png")
    fecam("combine copy")
    assert images(fecam) == dict.fromkeys(NAMES[1:], 6) | {name: 1, "emu": 2}


def test_a_class_that_only_lost_a_photo_can_still_be_combined(fecam, data, tiny):
    fecam(f"run --dataset data {tiny}")
    fecam("remove --label antelope data/train/antelope/000.png")
    fecam(f"add --label antelope spare/one {tiny} --recipe resnet --run-dir other")
    fecam("combine other")
    assert images(fecam)["antelope"] == 7


def test_a_data_set_of_which_no_class_is_left_is_refused(fecam, data, tiny):
    fecam(f"run --dataset data {tiny}")
    fecam("add --label emu spare/one")
    fecam(f"forget {' '.join(NAMES)}")
    shutil.rmtree(RUN / "features")
    assert "every class" in fecam("extract", status=1).err
    assert fecam("status --json").json["next"] is None


def test_a_name_from_a_renaming_that_was_undone_leads_to_its_class(fecam, data, tiny):
    fecam(f"add data {tiny}")
    fecam("rename antelope gazelle")
    fecam("undo")
    assert "now belong to the class 'antelope'" in fecam("forget gazelle", status=1).err
    fecam("forget antelope")
    assert files_with(RUN, "antelope", "gazelle") == []


def test_a_second_label_for_the_same_photos_is_forgotten_alone(fecam, data, tiny):
    fecam(f"add data {tiny}")
    before = images(fecam)
    fecam("add --label gazelle data/train/antelope")
    fecam("undo")
    fecam("forget gazelle")
    assert (files_with(RUN, "gazelle"), images(fecam)) == ([], before)


def test_a_renaming_that_only_the_history_records_keeps_the_class_out(
    fecam, data, tiny, monkeypatch
):
    fecam(f"add data {tiny}")
    shutil.copytree(RUN, "copy")
    with monkeypatch.context() as as_in_version_2:
        as_in_version_2.setattr(editing, "with_former_names", lambda header, _: header)
        fecam("rename antelope gazelle")
    fecam("forget gazelle")
    assert "leaving out 'antelope'" in fecam("combine copy").err
    assert sorted(images(fecam)) == NAMES[1:]


@pytest.mark.slow
def test_a_class_that_only_earlier_results_hold_is_forgotten_too(fecam, data, tiny):
    fecam(f"run --dataset data {tiny} --report")
    shutil.copytree("data", "fewer", ignore=shutil.ignore_patterns("antelope"))
    fecam(f"run --dataset fewer {tiny} --report --force")
    assert files_with(RUN, "antelope")
    fecam("forget antelope")
    assert files_with(RUN, "antelope") == []


@pytest.mark.slow
def test_every_store_of_the_run_is_purged_and_no_run_inside_it(fecam, data, tiny):
    fecam(f"run --dataset data {tiny}")
    fecam(f"extract --dataset data {tiny} --features {RUN}/more/other")
    fecam(f"extract --dataset data {tiny} --run-dir {RUN}/inner")
    inner = snapshot(RUN / "inner")
    assert "inner is a bundle or another run" in fecam("forget antelope").err
    assert snapshot(RUN / "inner") == inner
    shutil.rmtree(RUN / "inner")
    assert files_with(RUN, "antelope") == []


def test_a_shard_that_is_at_work_writes_no_forgotten_class_back(fecam, data, tiny, monkeypatch):
    fecam(f"run --dataset data {tiny}")
    rows, compute = features_of("antelope"), Extraction.compute

    def forget_first(extraction, shard):
        Run(RUN).forget("antelope")
        compute(extraction, shard)

    monkeypatch.setattr(Extraction, "compute", forget_first)
    fecam("extract --force --shard 0/2")
    assert list(RUN.glob("features/.parts/*")) == []
    assert files_with(RUN, "antelope", *rows) == []
