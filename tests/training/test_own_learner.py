import re
from pathlib import Path

import pytest

from tests.material import ROOT

pytestmark = pytest.mark.slow

MINE = """
from fecam_cli import Learner

class Mine(Learner):
    epochs = 250
    milestones = (60 / 250, 120 / 250, 180 / 250, 220 / 250)
    alpha = 1.0

    def loss(self, batch):
        logits = self.network(batch.images)
        return self.task_loss(logits, batch) + self.alpha * self.distillation_loss(logits, batch)
"""


@pytest.fixture(autouse=True)
def _own_module(row_of, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards
    Path("mine.py").write_text(MINE)


def test_lwf_of_ones_own_gives_the_row_of_ours(fecam):
    ours, theirs = fecam("compare --methods 'lwf,mine:Mine(alpha=3)' --json").json
    assert (theirs["steps"], theirs["trains_network"]) == (ours["steps"], True)
    assert theirs["settings"]["method.alpha"] == 3


def test_a_change_to_its_file_replaces_its_row(fecam):
    fecam("compare --methods mine:Mine")
    assert "Keeping the finished" in fecam("compare --methods mine:Mine").err
    Path("mine.py").write_text(MINE.replace(" + self", " - self"))
    assert "Training" in fecam("compare --methods mine:Mine").err
    assert len(fecam("table --json").json) == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def finish(self): 1 / 0", 'mine.py", line 13, in finish'),
        ("def scores(self, images): return self.network(images)[:, :1]", "of the shape"),
        ("def grow(self): super().grow(); self.more = self.network.head.widened(9)", "what learns"),
        ("kept = None\n    def finish(self): self.kept = self.network.head.bias + 1", "a setting"),
        (
            "def finish(self): self.task.features(self.network, self.task.rows[:1] * 0 + 59)",
            "nor exemplars",
        ),
    ],
)
def test_a_fault_in_it_is_explained(fecam, code, message):
    Path("mine.py").write_text(f"{MINE}\n    {code}")
    error = fecam("compare --methods mine:Mine --class-order natural", status=1).err
    assert message in error
    assert "fecam_cli" not in error


@pytest.mark.parametrize(
    ("code", "place"),
    [
        ("def __init__(self): super().__init__(); self._kept = []", "_kept"),
        ("kept = []", "kept"),
        ("def build(self, *a): super().build(*a); self.network.kept = []", "network.kept"),
    ],
)
def test_what_cannot_be_saved_is_named_and_no_state_lacks_it(fecam, code, place):
    finish = f"def finish(self): self.{place}.append(1); assert len(self.{place}) < 3"
    Path("mine.py").write_text(f"{MINE}\n    {code}\n    {finish}")
    error = fecam("compare --methods mine:Mine", status=1).err
    assert f"not its '{place.removeprefix('network.')}'" in error
    assert not list(Path("fecam-run").rglob("compare-*.safetensors"))


def test_a_tensor_may_take_the_place_of_a_none(fecam):
    code = "def __init__(self, gain=1): super().__init__(); self.kept = None"
    finish = "def finish(self): self.kept = self.network.head.bias + 1"
    Path("mine.py").write_text(f"{MINE}\n    {code}\n    {finish}")
    done = fecam("compare --methods 'mine:Mine(gain=2)' --json")
    assert (len(done.json[0]["steps"]), "warning" in done.err) == (3, False)


def test_milestones_that_are_written_as_epochs_are_refused(fecam):
    Path("mine.py").write_text(f"{MINE}\n    milestones = [60, 120]")
    assert "shares of the schedule" in fecam("compare --methods mine:Mine", status=2).err


def test_a_row_that_diverges_does_not_stop_the_others(fecam):
    error = fecam("compare --methods 'mine:Mine(alpha=1e39),replay'", status=1).err
    assert "has diverged in task 1" in error
    assert "--force" not in error
    assert [row["label"] for row in fecam("table --json").json] == ["replay"]


def test_a_task_of_one_class_is_learned_against_the_old_ones(fecam):
    check = "assert self.task_loss(logits, batch) > 0\n        return"
    Path("mine.py").write_text(MINE.replace("return", check))
    (row,) = fecam("compare --methods mine:Mine --init-cls 2 --increment 1 --json").json
    assert len(row["steps"]) == 5


def test_the_learner_in_the_docs_runs(fecam):
    page = (ROOT / "docs/rivals.md").read_text()
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (row,) = fecam("compare --methods 'mine:Mine(alpha=10)' --json").json
    assert (len(row["steps"]), row["settings"]["method.epochs"]) == (3, 1)
