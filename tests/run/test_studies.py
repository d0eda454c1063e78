import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest

from fecam_cli.evaluation.baselines import ranpac
from fecam_cli.settings import BASELINES, METHODS
from tests.material import blobs, write_npz


@pytest.fixture(autouse=True)
def _narrow_projection(monkeypatch):
    monkeypatch.setattr(ranpac, "RANPAC_WIDTH", 100)


@pytest.mark.slow
def test_compare_scores_every_method_with_its_time_and_size(fecam, imported):
    results = fecam("compare --init-cls 4 --increment 2 --json --report").json
    assert [each["method"] for each in results] == [*METHODS, *BASELINES]
    assert all(each["seconds"] > 0 and each["stored_bytes"] > 0 for each in results)
    assert [each["method"] for each in results if each["bound"]] == ["joint"]
    assert (imported / "compare.html").exists()


@pytest.mark.parametrize("method", METHODS)
def test_compare_agrees_with_evaluate_and_takes_its_tasks(fecam, imported, method):
    fecam(f"fit --init-cls 3 --seed 4 --method {method}")
    (compared,) = fecam(f"compare --methods {method} --json").json
    assert compared["steps"] == fecam("evaluate --json").json["steps"]


def test_seeds_give_the_mean_and_deviation_over_class_orders(fecam, imported):
    singles = [fecam(f"compare --methods ncm --seed {seed} --json").json[0] for seed in (1, 2, 3)]
    (together,) = fecam("compare --methods ncm --seeds 1,2,3 --json").json
    values = [each["average_accuracy"] for each in singles]
    assert together["average_accuracy"] == pytest.approx(np.mean(values))
    assert together["spread"]["average_accuracy"] == pytest.approx(np.std(values, ddof=1))


@pytest.mark.slow
def test_one_class_per_task_leaves_out_the_method_that_cannot_do_it(fecam, imported):
    outcome = fecam("compare --init-cls 1 --increment 1 --json")
    assert "leaving out deesil" in outcome.err
    assert {len(each["steps"]) for each in outcome.json} == {10}


@pytest.mark.slow
def test_every_method_copes_with_domains(fecam):
    data = blobs(classes=4)
    fecam(f"import {write_npz('x.npz', **data, domain_train=np.arange(120) % 2)}")
    results = fecam("compare --scenario domain --json").json
    assert min(each["last_accuracy"] for each in results) > 70


def test_ablate_gives_nine_rows_from_nearest_means_to_fecam(fecam, imported):
    rows = fecam("ablate --json").json
    ends = fecam("compare --methods ncm,fecam --json").json
    assert len({row["label"] for row in rows}) == len({row["description"] for row in rows}) == 9
    assert [rows[0]["steps"], rows[-1]["steps"]] == [each["steps"] for each in ends]


def test_ablate_leaves_tukey_out_for_signed_features(fecam):
    fecam(f"import {write_npz('x.npz', **blobs(signed=True))}")
    assert [row["label"].count("Tukey") for row in fecam("ablate --json").json] == [0] * 4


def test_tables_come_as_csv_markdown_and_latex(fecam, imported):
    rows = list(csv.DictReader(io.StringIO(fecam("compare --methods ncm,lda --csv").out)))
    assert [row["label"] for row in rows] == ["ncm", "lda"]
    assert "| ncm" in fecam("compare --methods ncm --format markdown").out
    assert r"\toprule" in fecam("compare --methods ncm --format latex").out


def test_an_unknown_method_is_wrong_usage(fecam, imported):
    assert "ranpac" in fecam("compare --methods svm", status=2).err


def test_each_seed_keeps_its_own_figures(fecam, imported):
    (merged,) = fecam("compare --methods ncm --seeds 1,2 --json").json
    for own, seed in zip(merged["per_seed"], (1, 2), strict=True):
        (alone,) = fecam(f"compare --methods ncm --seed {seed} --json").json
        assert (own["seed"], own["steps"], own["tasks"]) == (seed, alone["steps"], alone["tasks"])


def test_seeds_that_give_one_order_are_not_called_class_orders(fecam, imported):
    outcome = fecam("compare --methods ncm --seeds 1,2,3 --class-order natural")
    assert "over 3 seeds, which all give the same class order" in outcome.out
    assert "these seeds all give the same tasks" in outcome.err


def test_domains_are_named_and_come_in_the_order_asked_for(fecam):
    names = np.array(["day", "fog", "night"])
    write_npz("a.npz", **blobs(), domain_train=names[np.arange(300) % 3])
    fecam("import a.npz")

    def order(flags):
        steps = fecam(f"run --scenario domain --force --json {flags}").json["steps"]
        return [step["domain"] for step in steps]

    assert order("") == ["day", "fog", "night"]
    assert "--seed does not change these tasks" in fecam("fit --force --seed 4").err
    assert order("--class-order shuffled --seed 0") == ["night", "fog", "day"]
    Path("order.txt").write_text("fog\nday\nnight")
    assert order("--class-order order.txt") == ["fog", "day", "night"]
    assert "night" in fecam("evaluate").out
    line = "compare --methods ncm --scenario domain --seeds 0,1 --run-dir other"
    assert "over 2 domain orders" in fecam(f"{line} --features fecam-run/features").out


@pytest.mark.parametrize(
    "line", ["compare --methods fecam,lda --seeds 1,2", "compare --methods ncm", "ablate --seeds 3"]
)
def test_the_commands_that_a_result_gives_repeat_it(fecam, imported, line):
    fecam("fit --gamma1 5")
    first = fecam(f"{line} --json").json
    shutil.rmtree(imported)
    *earlier, last = (command.removeprefix("fecam ") for command in first[0]["commands"])
    for command in earlier:
        fecam(command)
    again = fecam(f"{last} --json").json
    assert [each["steps"] for each in again] == [each["steps"] for each in first]
