import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli.settings import METHODS
from fecam_cli.store import features
from fecam_cli.store.features import SplitFile
from tests.material import blobs, contents, distances, snapshot, write_npz


@pytest.mark.parametrize("method", METHODS)
def test_fitting_task_by_task_gives_the_file_of_fitting_at_once(fecam, imported, method):
    flags = f"--init-cls 4 --increment 2 --shots 3 --method {method}"
    shutil.copytree(imported, "whole")
    fecam(f"fit {flags} --run-dir whole")
    fecam(f"fit {flags} --task 0")
    for task in (2, 3):
        fecam(f"fit --task {task}")
    assert contents(imported / "stats.h5") == contents("whole/stats.h5")


def test_a_task_reads_only_its_own_features(fecam, imported, monkeypatch):
    fecam("fit --task 2 --class-order natural")
    labels, read = set(), SplitFile.features

    def spy(split, rows):
        labels.update(split.samples.labels[rows].tolist())
        return read(split, rows)

    monkeypatch.setattr(SplitFile, "features", spy)
    fecam("fit --task 3")
    assert labels == {7}


def test_a_class_larger_than_a_block_is_merged_from_blocks(fecam, imported, monkeypatch):
    fecam("fit")
    whole = distances(fecam)
    monkeypatch.setattr(features, "BLOCK_ROWS", 7)
    fecam("fit --force")
    assert_allclose(distances(fecam), whole, rtol=1e-5)


def test_current_statistics_are_left_alone(fecam, imported):
    fecam("fit --init-cls 0 --increment 2 --gamma1 2")
    before = snapshot(imported)
    for flags in ("", "--task 1", "--init-cls 0", "--gamma1 2 --method fecam", "--tukey 0.5"):
        assert "is current" in fecam(f"fit {flags}").err
    assert snapshot(imported) == before


@pytest.mark.parametrize(
    ("flags", "difference"),
    [("--gamma1 5", "--gamma1 was 3, now 5"), ("--seed 1", "--seed was 1993, now 1")],
)
def test_other_settings_are_named_and_need_force(fecam, imported, flags, difference):
    fecam("fit")
    before = snapshot(imported)
    error = fecam(f"fit {flags}", status=1).err
    assert difference in error
    assert "--force" in error
    assert snapshot(imported) == before
    fecam(f"fit {flags} --force")
    assert snapshot(imported) != before


@pytest.mark.parametrize(
    "flags", [*(f"--method {method}" for method in METHODS), "--method fecam --gamma1 9"]
)
def test_changing_the_method_needs_no_features(fecam, imported, flags):
    shutil.copytree(imported, "fresh")
    fecam(f"fit --init-cls 6 {flags} --run-dir fresh")
    fecam("fit --init-cls 6 --method ncm")
    shutil.rmtree(imported / "features")
    fecam(f"fit --force {flags}")
    assert contents(imported / "stats.h5") == contents("fresh/stats.h5")


def test_changing_the_transform_says_that_it_needs_the_features(fecam, imported):
    fecam("fit")
    shutil.rmtree(imported / "features")
    assert "needs the features" in fecam("fit --force --tukey off", status=1).err


def test_force_drops_later_tasks(fecam, imported):
    fecam("fit")
    fecam("fit --force --task 1")
    assert len(fecam("evaluate --json").json["steps"]) == 2


@pytest.mark.parametrize(("signed", "recipe"), [(False, "resnet"), (True, "vit")])
def test_the_recipe_follows_the_sign_of_the_features(fecam, signed, recipe):
    fecam(f"import {write_npz('x.npz', **blobs(signed=signed))}")
    assert f"Using recipe {recipe}" in fecam("fit").err


def test_unequal_classes_bring_a_warning_with_the_remedy(fecam):
    fecam(f"import {write_npz('x.npz', **blobs(width=128))}")
    assert "warning" not in fecam("fit").err
    assert "--method fecam-pooled" in fecam("fit --force --shots 5").err
    assert "warning" not in fecam("fit --force --shots 4 --gamma1 100").err


def test_an_edited_class_order_file_is_noticed(fecam, imported, tmp_path):
    order = tmp_path / "order.txt"
    order.write_text("0 1 2 3 4 5 6 7 8 9")
    fecam("fit --class-order order.txt")
    order.write_text("9 1 2 3 4 5 6 7 8 0")
    assert "have changed" in fecam("fit --class-order order.txt", status=1).err


def test_many_runs_share_one_store_without_touching_it(fecam, imported):
    before = snapshot(imported)
    for seed in (1, 2):
        fecam(f"run --features {imported}/features --run-dir seed{seed} --seed {seed}")
    assert fecam("evaluate --run-dir seed2 --json").json["settings"]["seed"] == 2
    assert snapshot(imported) == before


def test_domains_merge_into_the_classifier_of_all_their_samples(fecam):
    data = blobs()
    write_npz("x.npz", **data, domain_train=np.arange(len(data["y_train"])) % 3)
    fecam("import x.npz")
    fecam("fit")
    together = distances(fecam)
    fecam("fit --force --scenario domain --task 0")
    fecam("fit")
    assert_allclose(distances(fecam), together, rtol=1e-4)
    assert [step["classes"] for step in fecam("evaluate --json").json["steps"]] == [10] * 3


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--task 6", 2, "from 0 to 5"),
        ("--init-cls 11", 2, "only 10 classes"),
        ("--gamma1 -1", 2, "--gamma1 must be"),
        ("--gamma1 nan", 2, "--gamma1 must be"),
        ("--tukey half", 2, "or off"),
        ("--method qda", 2, "fecam-pooled"),
        ("--class-order random", 2, "shuffled, natural or a file"),
        ("--scenario domain", 1, "domain_train"),
        ("--device cuda:99", 2, "--device cpu"),
    ],
)
def test_wrong_flags_are_explained(fecam, imported, flags, status, message):
    assert message in fecam(f"fit {flags}", status).err
