"""The rows of a comparison: how they are written, made, tuned and kept."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli import FeCAM, Run
from fecam_cli.row_syntax import parse_row, split_rows, write_row
from fecam_cli.store.checkpoint import read_checkpoint_header
from tests.layouts import write_class_folders
from tests.material import blobs, files_with, write_npz

slow = pytest.mark.slow

MINE = """
import numpy as np
from fecam_cli import FeCAM

class Same(FeCAM):
    pass

class Fixed(FeCAM):
    def __init__(self):
        super().__init__(gamma1=300)

class Scaled(FeCAM):
    def __init__(self, alpha=1.0):
        super().__init__()
        self.alpha = alpha

    def estimate_covariance(self, covariance, count):
        return covariance + self.alpha * np.eye(len(covariance))
"""
TRAINING = "--dataset data --backbone resnet8 --epochs 1 --augment crop --no-amp --tasks 3"


@pytest.fixture(autouse=True)
def _own_module(fecam, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards
    Path("mine.py").write_text(MINE)


@pytest.fixture
def data(fecam):
    write_class_folders(Path("data"), ["ant", "bee", "cat", "dog", "eel", "quokka"], 10, size=8)


def steps(rows):
    return [row["steps"] for row in rows]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("fecam ncm, lda", [("fecam", "fecam"), ("ncm", "ncm"), ("lda", "lda")]),
        ("A=fecam B=mine:Mine", [("A", "fecam"), ("B", "mine:Mine")]),
        ("My method (v2)=fecam,ncm", [("My method (v2)", "fecam"), ("ncm", "ncm")]),
        ("γ=10=fecam(gamma1=10, tukey=off)", [("γ=10", "fecam")]),
        ("fecam(gamma1=[1, 2]),ncm", [("fecam(gamma1=[1, 2])", "fecam"), ("ncm", "ncm")]),
        (r"Ours$_{a,b}$=C:\my\mine.py:Mine", [("Ours$_{a,b}$", r"C:\my\mine.py:Mine")]),
        ("l2p(backbone=hf:a)", [("l2p(backbone=hf:a)", "l2p")]),
    ],
)
def test_a_list_of_rows_is_read_as_it_is_meant(text, rows):
    assert [(row.label, row.method) for row in map(parse_row, split_rows(text))] == rows


def test_a_rows_settings_read_back():
    settings = {"a": 1, "b": 0.5, "c": "off", "d": (0.5, 0.75), "e": None, "f": "7", "g": True}
    row = parse_row(write_row("mine:Mine", settings | {"h": [1, "off"]}))
    assert (row.own, row.grid) == (settings, {"h": [1, "off"]})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("fecam(gamma1=10", "cannot read the row"),
        ("fecam(10)", "not KEY=VALUE"),
        ("fecam(gama1=10)", "did you mean 'gamma1'"),
        ("fecam(gamma1=1,gamma1=2)", "twice"),
        ("fecam(gamma1=[1,-1])", "from 0 up"),
        ("ncm(gamma1=1)", "has no setting"),
        ("lda(gamma1=1)", "it has none"),
        ("mine:Scaled(beta=1)", "does not take"),
    ],
)
def test_a_slip_in_a_row_is_refused_before_any_work(fecam, imported, row, message):
    error = fecam(f"compare --methods 'ncm,{row}'", status=2).err
    assert (message in error, "Scoring" in error) == (True, False)


def test_a_rows_own_settings_are_those_flags_for_that_row_alone(fecam, imported):
    rows = fecam("compare --methods 'γ=10=fecam(gamma1=10),fecam' --gamma1 5 --json").json
    alone = [fecam(f"compare --methods fecam --gamma1 {g} --json").json[0] for g in (10, 5)]
    assert steps(rows) == steps(alone)
    assert [row["label"] for row in rows] == ["γ=10", "fecam"]


def test_a_subclass_that_adds_nothing_gives_fecams_row_under_any_flags(fecam, imported):
    flags = "--gamma1 10 --tukey off --json"
    ours, same, fixed = fecam(f"compare --methods fecam,mine:Same,mine:Fixed {flags}").json
    own = fecam(f"compare --methods 'fecam(gamma1=300),mine:Same(gamma1=300)' {flags}").json
    assert ours["steps"] == same["steps"] != fixed["steps"]
    assert steps(own) == [fixed["steps"]] * 2


@pytest.mark.parametrize("normalize", ["correlation", "determinant", "none"])
def test_a_variant_that_changes_nothing_has_fecams_distances(normalize):
    class Unchanged(FeCAM):
        def measure_distance(self, offsets, precision):
            return super().measure_distance(offsets, precision)

    x, y, queries, _ = blobs().values()
    variant = Unchanged(normalize=normalize).fit(x[:99], y[:99])
    variant.predict(queries)  # it must not keep what later samples outdate
    variant.partial_fit(x[99:], y[99:])
    expected = FeCAM(normalize=normalize).fit(x, y).decision_function(queries)
    assert_allclose(variant.decision_function(queries), expected, rtol=1e-3)


def test_a_variants_covariance_and_distance_decide_its_answers():
    class Manhattan(FeCAM):
        def estimate_covariance(self, covariance, count):
            return np.eye(len(covariance)) / count

        def measure_distance(self, offsets, precision):
            return np.abs(offsets @ precision).sum(axis=1)

    x, y, queries, _ = blobs().values()
    model = Manhattan(recipe="algorithm1", tukey="off").fit(x, y)
    expected = [30 * np.abs(queries - x[y == k].mean(axis=0)).sum(axis=1) for k in range(10)]
    assert_allclose(-model.decision_function(queries), np.transpose(expected), rtol=1e-4)


@pytest.mark.parametrize(
    "row", ["fecam(gamma1=[0.01,1,30],gamma2=0)", "mine:Scaled(alpha=[1e-5,1e-3,1])"]
)
def test_each_class_order_is_tuned_on_its_own_base_task(fecam, imported, row):
    tuning = fecam(f"tune --method '{row}' --seeds 1,2,3 --json").json
    (compared,) = fecam(shlex.join([*shlex.split(tuning["command"])[1:], "--json"])).json
    for tuned, scored in zip(tuning["per_seed"], compared["per_seed"], strict=True):
        alone = fecam(f"tune --method '{row}' --seed {tuned['seed']} --json").json
        assert scored["tuned"].items() <= alone["best"].items() == tuned["best"].items()
        fixed = write_row(parse_row(row).method, parse_row(row).own | scored["tuned"])
        line = f"compare --methods '{fixed}' --seed {scored['seed']} --run-dir b --json"
        assert fecam(f"{line} --features fecam-run/features").json[0]["steps"] == scored["steps"]
    assert len({json.dumps(each["grid"]) for each in tuning["per_seed"]}) == 3
    assert [len(row["per_seed"]) for row in fecam("table --json").json] == [3]


def test_tuning_a_row_reads_nothing_of_the_later_tasks(fecam):
    data, chosen = blobs(), []
    for name in "ab":
        fecam(f"import {write_npz(f'{name}.npz', **data)} --run-dir {name}")
        line = "--methods 'fecam(gamma1=[0.01,0.1,1,30],gamma2=0)' --class-order natural"
        chosen.append(fecam(f"compare {line} --run-dir {name} --json").json[0]["tuned"])
        data["X_train"][data["y_train"] >= 5] **= 3
        data["X_test"][:] = 1
    assert chosen[0] == chosen[1] != {}


def test_a_later_row_joins_the_earlier_ones(fecam, imported):
    fecam("compare --methods fecam,ncm,lda")
    assert [row["label"] for row in fecam("compare --methods mine:Same --json").json] == [
        "mine:Same"
    ]
    fecam("ablate")
    assert [row["label"] for row in fecam("table --json").json] == [
        "fecam",
        "ncm",
        "lda",
        "mine:Same",
    ]


def test_the_rows_that_an_earlier_release_left_are_kept_too(fecam, imported):
    fecam("compare --methods fecam,ncm --seeds 1,2")
    shutil.rmtree(imported / "compare-rows")
    fecam("compare --methods lda,ncm --seeds 1,2")
    rows = fecam("table --json").json
    assert [(row["label"], len(row["per_seed"])) for row in rows] == [
        ("fecam", 2),
        ("ncm", 2),
        ("lda", 2),
    ]


@pytest.mark.parametrize(("tasks", "sizes"), [(5, [2] * 5), (4, [3, 3, 2, 2]), (1, [10])])
def test_tasks_splits_the_classes_evenly_and_displaces_other_sizes(fecam, imported, tasks, sizes):
    fecam("init --init-cls 6")
    assert list(map(len, fecam(f"run --tasks {tasks} --json").json["tasks"])) == sizes
    assert list(map(len, fecam("run --init-cls 5 --increment 5 --force --json").json["tasks"])) == [
        5,
        5,
    ]


@pytest.mark.parametrize(
    ("flags", "message"), [("--tasks 11", "only 10"), ("--tasks 2 --increment 3", "one or")]
)
def test_tasks_that_cannot_be_are_refused(fecam, imported, flags, message):
    assert message in fecam(f"fit {flags}", status=2).err


@slow
def test_compare_needs_no_earlier_stage_and_leaves_them_for_later_ones(fecam, data):
    (frozen, _) = fecam(f"compare --methods fecam,lwf {TRAINING} --json").json
    assert fecam("run --json").json["steps"] == frozen["steps"]
    later = fecam("compare --methods lwf,icarl --memory 6")
    assert "Keeping the finished lwf" in later.err
    assert "Training resnet8" not in later.err
    table = fecam("table --json")
    assert ([row["label"] for row in table.json], table.err) == (["fecam", "lwf", "icarl"], "")


@slow
def test_jobs_for_each_method_and_seed_give_the_table_of_one_job(fecam, data):
    together = fecam(
        f"compare --methods fecam,icarl --seeds 1,2 {TRAINING} --run-dir one --json"
    ).json
    trainings = 0
    for method, seed in [("icarl", 2), ("fecam", 1), ("fecam", 2), ("icarl", 1)]:
        errors = fecam(f"compare --methods {method} --seed {seed} {TRAINING}").err
        trainings += errors.count("Training resnet8")
    assert trainings == 2
    table = fecam("table --rows fecam,icarl --json")
    assert table.err == ""
    for ours, theirs in zip(table.json, together, strict=True):
        assert steps(sorted(ours["per_seed"], key=lambda run: run["seed"])) == steps(
            theirs["per_seed"]
        )
    assert "Scoring" not in fecam("compare --methods fecam,icarl --seeds 1,2").err


@slow
def test_other_seeds_get_other_bases_and_the_runs_own_stays(fecam, data):
    fecam(f"run {TRAINING}")
    before = read_checkpoint_header(Path("fecam-run/backbone.safetensors"))
    (row,) = fecam("compare --methods fecam --seeds 1,2 --json").json
    bases = [read_checkpoint_header(file) for file in sorted(Path().glob("*/*/seed-*/backbone.*"))]
    assert [base.trained_on.classes for base in bases] == [
        run["tasks"][0] for run in row["per_seed"]
    ]
    assert read_checkpoint_header(Path("fecam-run/backbone.safetensors")) == before
    assert fecam("status --json").json["next"] is None


@slow
def test_on_a_pretrained_network_fecam_stays_frozen_while_a_learner_tunes_it(fecam, data, tiny):
    fecam(f"extract --dataset data {tiny}")
    frozen, tuned = fecam("compare --methods 'fecam,lwf(epochs=1)' --tasks 2 --json").json
    assert "trained on" not in frozen["backbone"]
    assert tuned["backbone"].startswith("test_resnet trained on 3 classes")
    assert tuned["settings"]["method.lr"] == tuned["settings"]["lr"] < 0.01
    assert not Path("fecam-run/backbone.safetensors").exists()


@slow
def test_a_forgotten_class_leaves_the_rows_and_the_bases_and_stays_out(fecam, data):
    fecam(f"compare --methods fecam,lwf {TRAINING} --seeds 1,2")
    fecam("fit")
    fecam("forget quokka")
    assert not files_with("fecam-run", "quokka")
    rows = fecam("compare --methods fecam,lwf --seeds 2 --json").json
    assert [row["steps"][-1]["classes"] for row in rows] == [5, 5]
    assert not files_with("fecam-run", "quokka")


@slow
def test_the_commands_of_a_learners_row_repeat_it(fecam, data):
    (first,) = Run().compare(
        "icarl", dataset="data", backbone="resnet8", epochs=1, tasks=2, memory=6
    )
    (command,) = first.commands
    (again,) = fecam(f"{command.removeprefix('fecam ')} --run-dir other --json").json
    assert [step["accuracy"] for step in again["steps"]] == [step.accuracy for step in first.steps]


@slow
def test_copies_of_training_images_are_counted_beside_the_score(fecam, tiny):
    write_class_folders(Path("data/train"), "abcd", 5)
    write_class_folders(Path("data/test"), "abcd", 1, seed=1)
    for name in "abc":
        shutil.copy(f"data/train/{name}/000.png", f"data/test/{name}/copy.png")
    note = "3 of the 7 test images are copies of training images"
    assert note in fecam(f"run --dataset data {tiny} --tasks 2 --report").out
    assert note in Path("fecam-run/report.html").read_text()
    for line in ("compare --methods ncm", "compare --methods 'lwf(epochs=1)' --epochs 1", "table"):
        assert note in fecam(line).out


@slow
def test_rows_from_before_a_change_of_the_images_are_named(fecam, data):
    fecam(f"compare --methods lwf,replay {TRAINING}")
    write_class_folders(Path("data"), ["ant"], 10, size=8, seed=1)
    assert "Training lwf" in fecam("compare --methods lwf").err
    assert "'lwf' against 'replay'" in fecam("table").err


@slow
def test_no_row_starts_from_a_base_that_was_trained_on_todays_test_images(fecam):
    write_class_folders(Path("data/train"), "abcdef", 6, size=8)
    write_class_folders(Path("data/test"), "abcdef", 2, size=8, seed=1)
    (before,) = fecam(f"compare --methods fecam {TRAINING} --json").json
    for name in "abcdef":
        Path(f"data/train/{name}/000.png").rename(f"data/test/{name}/moved.png")
    after = fecam("compare --methods fecam,replay --json")
    assert "Training resnet8 on 10 images" in after.err
    assert after.json[0]["identity"]["weights"] != before["identity"]["weights"]


@slow
def test_a_frozen_row_has_the_base_that_a_learner_would_have(fecam, data):
    (trial,) = fecam(f"compare --methods fecam {TRAINING} --json").json
    assert "base: --epochs 1" in fecam("compare --methods replay").err
    Path("fecam-run/fecam.toml").write_text("epochs = 2")
    (alone,) = fecam("compare --methods fecam --json").json
    assert alone["identity"]["weights"] != trial["identity"]["weights"]
    beside = fecam("compare --methods fecam,replay --json").json[0]
    assert alone["identity"] == beside["identity"]
    assert "Epochs of the base training: 1 or 2." in fecam("table").out


def test_seeds_of_other_versions_of_a_users_code_are_not_averaged(fecam, imported):
    fecam("compare --methods mine:Scaled --seeds 1,2")
    Path("mine.py").write_text(MINE.replace("covariance + self", "2 * covariance + self"))
    fecam("compare --methods mine:Scaled --seeds 1")
    table = fecam("table --json")
    assert [row["seed"] for row in table.json] == [1, 2]
    assert "several versions of its code" in table.err


def test_the_seeds_of_an_experiment_stay_under_one_label(fecam, imported):
    def rows():
        return [(row["label"], len(row["per_seed"])) for row in fecam("table --json").json]

    fecam("compare --methods 'fecam,fecam(gamma1=3)' --seeds 1,2")
    assert rows() == [("fecam", 2)]
    fecam("compare --methods Ours=fecam --seeds 1")
    assert rows() == [("Ours", 2)]


def test_a_subclass_that_adds_nothing_stores_as_much_as_fecam(fecam, imported):
    ours, theirs = fecam("compare --methods fecam,mine:Same --json").json
    assert ours["stored_bytes"] == theirs["stored_bytes"]
