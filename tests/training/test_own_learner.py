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


def test_what_cannot_be_saved_is_named_and_no_state_lacks_it(fecam):
    code = "def __init__(self, gain=1): super().__init__(); self.kept = []"
    Path("mine.py").write_text(
        f"{MINE}\n    {code}\n    def finish(self): self.kept.append(1); assert len(self.kept) < 3"
    )
    assert "not its 'kept'" in fecam("compare --methods 'mine:Mine(gain=2)'", status=1).err
    assert not list(Path("fecam-run").rglob("compare-*.safetensors"))


def test_the_learner_in_the_docs_runs(fecam):
    page = (ROOT / "docs/rivals.md").read_text()
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (row,) = fecam("compare --methods 'mine:Mine(alpha=10)' --json").json
    assert (len(row["steps"]), row["settings"]["method.epochs"]) == (3, 1)
