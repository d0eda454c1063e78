import csv
import io

import numpy as np
import pytest

from fecam_cli.evaluation.baselines import ranpac
from fecam_cli.settings import BASELINES, METHODS
from tests.material import blobs, write_npz


@pytest.fixture(autouse=True)
def _narrow_projection(monkeypatch):
    monkeypatch.setattr(ranpac, "RANPAC_WIDTH", 100)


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


def test_one_class_per_task_leaves_out_the_method_that_cannot_do_it(fecam, imported):
    outcome = fecam("compare --init-cls 1 --increment 1 --json")
    assert "leaving out deesil" in outcome.err
    assert {len(each["steps"]) for each in outcome.json} == {10}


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
