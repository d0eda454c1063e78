from pathlib import Path

import pytest

from tests.material import blobs, write_npz

MINE = """
import numpy as np

class Mine:
    def __init__(self):
        self.means = {}

    def partial_fit(self, X, y):
        print("given", len(X), "rows of", len(set(y)), "classes")
        self.means = {k: X[y == k].mean(0) for k in np.unique(y)} | self.means
        self.classes_ = list(self.means)

    def decision_function(self, X):
        return -np.stack([((X - m) ** 2).sum(1) for m in self.means.values()], 1)
"""


@pytest.fixture(autouse=True)
def _own_module_path(monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards


@pytest.mark.parametrize("name", ["mine:Mine", "./mine.py:Mine"])
def test_nearest_means_of_ones_own_score_as_ours_do(fecam, imported, name):
    Path("mine.py").write_text(MINE)
    outcome = fecam(f"compare --methods ncm,Own={name} --recipe algorithm1 --json --figures out")
    ours, theirs = outcome.json
    assert (theirs["label"], theirs["steps"]) == ("Own", ours["steps"])
    given = [line for line in outcome.err.splitlines() if line.startswith("given")]
    assert given == ["given 150 rows of 5 classes"] + ["given 30 rows of 1 classes"] * 5
    assert Path("out/accuracy.pdf").exists()


@pytest.mark.parametrize("name", ["linear_model:SGDClassifier", "naive_bayes:GaussianNB"])
def test_scikit_learns_classifiers_run_as_they_are(fecam, imported, name):
    (result,) = fecam(f"compare --methods sklearn.{name} --init-cls 10 --json").json
    assert result["last_accuracy"] > 60


def test_an_error_in_it_comes_with_the_users_traceback(fecam, imported):
    Path("mine.py").write_text(MINE.replace("list(self.means)", "1 / 0"))
    error = fecam("compare --methods mine:Mine", status=1).err
    assert 'mine.py", line 11, in partial_fit' in error
    assert "ZeroDivisionError" in error
    assert "fecam_cli" not in error


@pytest.mark.parametrize(
    ("name", "old", "new", "status", "message"),
    [
        ("yours:Mine", "", "", 2, "no file yours.py"),
        ("mine:mine", "", "", 2, "did you mean 'Mine'"),
        ("mine:Mine", "__init__(self", "__init__(self, width", 2, "name a function"),
        ("mine:Mine", "partial_fit", "fit", 2, "has no partial_fit"),
        ("mine:Mine", "self.classes_", "self.labels", 1, "classes_"),
        ("mine:Mine", "], 1)", "], 0)", 1, "a score for each row and class"),
        ("mine:Mine", " | self.means", "", 1, "has been taught the classes 0 to 5"),
        ("mine:Mine", "return -", "return np.nan * ", 1, "gives NaN"),
    ],
)
def test_a_broken_contract_is_explained(fecam, imported, name, old, new, status, message):
    Path("mine.py").write_text(MINE.replace(old, new))
    assert message in fecam(f"compare --methods {name}", status).err


def test_it_cannot_change_what_the_next_method_sees(fecam):
    write_npz("a.npz", **blobs())
    fecam("import a.npz")
    Path("mine.py").write_text(MINE.replace("return -", "X *= 0; return -"))
    alone = fecam("compare --methods ncm --json").json[0]["steps"]
    assert fecam("compare --methods mine:Mine,ncm --json").json[1]["steps"] == alone


def test_a_seed_gives_the_same_result_alone_or_after_another(fecam, imported):
    shared = MINE.replace("def __init__(self):\n        self.means = {}", "means = {}")
    noisy = shared.replace("mean(0)", "mean(0) + np.random.rand(16)")
    Path("mine.py").write_text(noisy.replace("self.means = ", "Mine.means = "))
    (both,) = fecam("compare --methods mine:Mine --seeds 1,2 --json").json
    (alone,) = fecam("compare --methods mine:Mine --seed 2 --json").json
    assert both["per_seed"][1]["steps"] == alone["steps"]


def test_scores_may_be_tensors_with_a_gradient(fecam, imported):
    tensors = MINE.replace("return -", "return -torch.ones(1, requires_grad=True) * torch.tensor(")
    Path("mine.py").write_text(f"import torch\n{tensors.rstrip()})")
    assert fecam("compare --methods mine:Mine --json").json[0]["last_accuracy"] > 80
