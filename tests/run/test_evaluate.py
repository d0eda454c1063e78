import json

import numpy as np
import pytest

from fecam_cli.settings import METHODS
from fecam_cli.store import stats
from tests.material import blobs, distances, write_npz


@pytest.mark.parametrize("method", METHODS)
def test_each_step_is_what_a_classifier_fitted_that_far_scores(fecam, imported, method):
    y = blobs()["y_test"]
    fecam(f"fit --init-cls 4 --increment 3 --class-order natural --method {method} --task 0")
    expected = []
    for task, classes in enumerate((4, 7, 10)):
        fecam(f"fit --task {task}")
        expected.append(100 * (distances(fecam).argmin(axis=1) == y)[y < classes].mean())
    result = fecam("evaluate --json").json
    assert [step["accuracy"] for step in result["steps"]] == pytest.approx(expected)
    assert result["average_accuracy"] == pytest.approx(np.mean(expected))
    assert result == json.loads((imported / "results.json").read_text())


def test_distances_keep_the_original_labels_in_any_class_order(fecam, imported):
    fecam("fit --class-order natural")
    natural = distances(fecam)
    fecam("fit --force --class-order shuffled")
    np.testing.assert_allclose(distances(fecam), natural, rtol=1e-4)


def test_results_give_the_original_names(fecam, tmp_path):
    write_npz("x.npz", **blobs(classes=3), class_names=["ant", "bee", "cat"])
    (tmp_path / "order").write_text("2\n0\n1\n")
    fecam("import x.npz")
    fecam("fit --class-order order")
    assert fecam("evaluate --json").json["tasks"] == [["cat"], ["ant"], ["bee"]]


def test_another_method_is_replayed_from_the_same_file(fecam, imported):
    fecam("fit")
    replayed = fecam("evaluate --method fecam-common --json").json
    fecam("fit --force --method fecam-common")
    assert replayed == fecam("evaluate --json").json


def test_missing_inputs_name_the_command_that_makes_them(fecam, tmp_path):
    assert "`fecam extract`" in fecam("fit", status=1).err
    assert "`fecam fit`" in fecam("evaluate", status=1).err
    assert "`fecam add`" in fecam("predict x.png", status=1).err
    assert not (tmp_path / "fecam-run").exists()


def test_other_samples_of_the_same_classes_are_told_apart(fecam, imported):
    fecam("fit")
    first = fecam("evaluate --json").json["identity"]
    fecam(f"import {write_npz('blobs.npz', **blobs(seed=1))} --force")
    assert "other features" in fecam("evaluate", status=1).err
    fecam("fit --force")
    assert fecam("evaluate --json").json["identity"]["features"] != first["features"]


def test_few_shot_runs_report_base_new_their_harmonic_mean_and_the_drop(fecam, imported):
    fecam("fit --shots 2")
    result = fecam("evaluate --json").json
    figures, (base, *later) = result["few_shot"], result["steps"][-1]["per_task"]
    assert (figures["base"], figures["new"]) == pytest.approx((base, np.mean(later)))
    assert figures["harmonic_mean"] == pytest.approx(2 / (1 / base + 1 / np.mean(later)))
    assert figures["drop"] == pytest.approx(
        result["steps"][0]["accuracy"] - result["last_accuracy"]
    )


def test_the_commands_in_a_result_repeat_it(fecam, imported, monkeypatch):
    fecam("fit --increment 2 --seed 5 --gamma1 4.5 --shots 9")
    result = fecam("evaluate --json").json
    monkeypatch.setenv("FECAM_RUN_DIR", "again")
    for command in result["commands"]:
        fecam(command.removeprefix("fecam "))
    assert fecam("evaluate --json").json["steps"] == result["steps"]


@pytest.mark.slow
def test_the_report_and_its_figures_are_written(fecam, imported, tmp_path):
    fecam("fit")
    fecam("evaluate --report --analyses --figures paper")
    assert "t-SNE" in (imported / "report.html").read_text()
    names = {path.stem for path in (tmp_path / "paper").glob("*.pdf")}
    assert names == {"accuracy", "task-matrix", "singular-values", "tsne"}


def test_hostile_class_names_reach_the_terminal_as_text(fecam):
    names = ["[bold]a[/]", "\x1b[31mb", "=1+1"]
    fecam(f"import {write_npz('x.npz', **blobs(classes=3), class_names=names)}")
    fecam("fit")
    out = fecam("status").out
    assert "[bold]a[/]" in out
    assert "\x1b" not in out


@pytest.mark.slow
def test_a_report_that_is_there_follows_the_results(fecam, imported):
    fecam("run --report")
    fecam("fit --force --method fecam-diagonal")
    fecam("evaluate")
    assert "fecam-diagonal" in (imported / "report.html").read_text()
    assert fecam("status --json").json["stages"]["evaluate"]["state"] == "current"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fecam", "fecam-pooled --rank 4"])
@pytest.mark.parametrize("held", [0, 3000, 10**6])
def test_blocks_of_rows_give_the_result_and_the_distances_of_one(
    fecam, imported, monkeypatch, method, held
):
    monkeypatch.setattr("fecam_cli.classifier.incremental.MODEL_CACHE_BYTES", held)
    fecam(f"fit --method {method}")
    line = "evaluate --force --json --distances d.npy"
    whole, expected = fecam(line).json, np.load("d.npy")
    monkeypatch.setattr("fecam_cli.classifier.scoring.FLOATS_PER_BLOCK", 1)
    monkeypatch.setattr("fecam_cli.classifier.scoring.CPU_ROWS", 17)
    monkeypatch.setattr("fecam_cli.evaluation.replay.FLOATS_PER_PIECE", 50)
    assert fecam(line).json == whole
    np.testing.assert_allclose(np.load("d.npy"), expected, rtol=1e-5)


def test_small_class_models_are_read_once_for_all_blocks(fecam, imported, monkeypatch):
    fecam("fit")
    reads, read = [], stats.model_from_record
    monkeypatch.setattr(stats, "model_from_record", lambda record: reads.append(1) or read(record))
    monkeypatch.setattr("fecam_cli.classifier.scoring.FLOATS_PER_BLOCK", 1)
    monkeypatch.setattr("fecam_cli.classifier.scoring.CPU_ROWS", 17)
    fecam("evaluate")
    assert len(reads) == 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fecam", "fecam-pooled"])
def test_the_last_step_alone_is_never_taken_for_the_whole(fecam, imported, method):
    fecam(f"fit --method {method} --shots 5")
    last = fecam("evaluate --last --json --report").json
    assert (last["average_accuracy"], last["forgetting"], last["last_only"]) == (None, None, True)
    assert len(fecam("evaluate --last --csv").out.splitlines()) == 2
    assert fecam("table --json").json[0]["average_accuracy"] is None
    assert fecam("status --json").json["stages"]["evaluate"]["state"] == "unfinished"

    whole = fecam("run --json")
    assert "Wrote fecam-run/report.html" in whole.err
    assert whole.json["steps"][-1] == last["steps"][-1]
    assert fecam("evaluate --last --json").json == last
    assert fecam("table --json").json[0]["average_accuracy"] == whole.json["average_accuracy"]
