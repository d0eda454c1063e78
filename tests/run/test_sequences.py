"""The promises hold over any commands, edits of fecam.toml, and deleted or touched files."""

import io
import json
import os
import shlex
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fecam_cli import FeCAM
from fecam_cli.cli.main import execute
from tests.layouts import write_class_folders
from tests.material import snapshot

RUN = Path("fecam-run")
IN_DATA, SPARE = ["ant", "bee", "cat", "dog"], ["fox", "gnu"]
EXAMPLES = int(os.environ.get("FECAM_SEQUENCES", 8))  # for each way to begin

COMMANDS = [
    "run",
    "run --task 0",
    "run --gamma1 5",
    "run --tukey off",
    "run --img-size 16",
    "run --dataset others",
    "extract",
    "extract --img-size 16",
    "extract --dataset photos",
    "extract --shard 0/2",
    "fit",
    "fit --task 0",
    "fit --method fecam-pooled",
    "fit --method ncm",
    "fit --tukey off",
    "fit --increment 2",
    "evaluate",
    "evaluate --method ncm",
    "evaluate photos",
    "train-base --backbone test_resnet --epochs 1",
    "train-base --backbone test_resnet --epochs 2",
]
LINES = {
    "tukey": "'off'",
    "gamma1": "7",
    "method": "'fecam-common'",
    "increment": "2",
    "img_size": "24",
    "test_fraction": "0.4",
    "epochs": "3",
    "dataset": "'photos'",
}
FILES = ["features", "features/test.h5", "results.json", "report.html", "undo-history"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def fecam(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = execute(shlex.split(line.removeprefix("fecam ")))
    if not line.startswith("status"):
        note(f"$ {line} → {status}\n{err.getvalue()}")
    return Outcome(status, out.getvalue(), err.getvalue())


def status():
    outcome = fecam("status --json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def distances():
    if not (RUN / "stats.h5").exists():
        return None
    model = FeCAM.load(RUN / "stats.h5")
    queries = np.random.default_rng(0).random((3, model.n_features_in_))
    return model.classes_.tolist(), model.decision_function(queries).tolist()


def backbone():
    return snapshot(RUN).get(str(RUN / "backbone.safetensors"))


class Sequences(RuleBasedStateMachine):
    def __init__(self, beginning):
        super().__init__()
        self.folder = tempfile.mkdtemp(dir=beginning.parent)
        shutil.copytree(beginning, self.folder, dirs_exist_ok=True)
        self.lines = {}
        self.taught = set()  # the classes that `add` has taught
        self.forgotten = set()
        self.earlier = []  # for each step of history: the distances, the backbone and `taught`

    def teardown(self):
        os.chdir(Path(self.folder).parent)
        shutil.rmtree(self.folder)

    @initialize()
    def begin(self):
        os.chdir(self.folder)
        assert fecam(Path("first").read_text()).status == 0
        if status()["undo"]:  # undoing the first `add` would leave a blank run, on the default ViT
            shutil.rmtree(RUN / "undo-history")
            self.taught = set(IN_DATA)

    def steps(self):
        return {path.name for path in RUN.glob("undo-history/*")}

    def do(self, line):
        """Run a command that is neither `forget` nor `undo`, and check that it loses nothing."""
        before, steps = (distances(), backbone(), set(self.taught)), self.steps()
        outcome = fecam(line)
        if stepped := self.steps() - steps:
            assert len(stepped) == 1
            self.earlier.append(before)
        classes = set(status()["classes"])
        lost = self.taught - classes or (before[1] and backbone() != before[1])
        if lost:
            assert "--force" in line
            assert stepped
        if "giving up the added images" in outcome.err and outcome.status == 0:
            self.taught = set()
        assert self.taught <= classes
        assert line.startswith("add") or not classes & self.forgotten
        return outcome

    @rule(line=st.sampled_from(COMMANDS), force=st.booleans())
    def command(self, line, force):
        self.do(line + " --force" * force)

    @rule(name=st.sampled_from([*SPARE, "cat"]), image=st.sampled_from(["", "000.png"]))
    def add(self, name, image):
        outcome = self.do(f"add --label {name} spare/{name}/{image} --json")
        if outcome.status == 0:
            self.taught.add(name)
            self.forgotten.discard(name)
            assert name in status()["classes"]

    @precondition(lambda self: len(status()["classes"]) > 2)
    @rule(data=st.data())
    def forget(self, data):
        classes = status()["classes"]
        name = data.draw(st.sampled_from(classes))
        outcome = fecam(f"forget {name}")
        if outcome.status == 0:
            self.taught.discard(name)
            self.forgotten.add(name)
            self.earlier.clear()
            classes.remove(name)
        assert status()["classes"] == classes

    @rule()
    def undo(self):
        assert bool(status()["undo"]) == bool(self.earlier)
        assert fecam("undo").status == (0 if self.earlier else 1)
        if self.earlier:
            then, weights, self.taught = self.earlier.pop()
            assert distances() == then
            assert not weights or backbone() == weights

    @rule(name=st.sampled_from(sorted(LINES)))
    def write_or_delete_a_line(self, name):
        if not self.lines.pop(name, None):
            self.lines[name] = LINES[name]
        (RUN / "fecam.toml").write_text("".join(f"{k} = {v}\n" for k, v in self.lines.items()))

    @rule(name=st.sampled_from(FILES))
    def delete(self, name):
        path = RUN / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if name == "undo-history":
            self.earlier.clear()

    @rule(name=st.sampled_from(["photos/ant/000.png", "fecam-run/stats.h5"]))
    def touch(self, name):
        if (path := Path(name)).exists():
            os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))

    @rule(stage=st.sampled_from(["train-base", "extract", "fit", "evaluate"]))
    def a_stage_is_current_exactly_when_its_command_does_nothing(self, stage):
        state, before = status()["stages"][stage]["state"], snapshot(RUN)
        if state != "unused":
            idle = self.do(stage).status == 0 and snapshot(RUN) == before
            assert idle == (state == "current"), state

    @rule()
    def the_advice_succeeds_loses_nothing_and_ends(self):
        taught, weights = set(self.taught), backbone()
        for _ in range(6):
            if (line := status()["next"]) is None:
                break
            assert self.do(line).status == 0
        assert status()["next"] is None
        assert self.taught == taught
        assert not weights or backbone() == weights


@pytest.mark.parametrize(
    "first",
    [
        "run --dataset photos {tiny}",
        "run --dataset photos --backbone test_resnet --epochs 1 --no-amp",
        "add photos {tiny}",
    ],
    ids=["pretrained", "trained", "added"],
)
def test_any_sequence_keeps_the_promises(fecam, tmp_path, tiny, first):
    beginning = tmp_path / "beginning"
    write_class_folders(beginning / "photos", IN_DATA, 5)
    write_class_folders(beginning / "others", ["cat", "elk", "hen", "owl"], 5, seed=1)
    write_class_folders(beginning / "spare", [*SPARE, "cat"], 3, seed=2)
    (beginning / "first").write_text(first.format(tiny=tiny))
    phases = [Phase.generate]
    run_state_machine_as_test(
        lambda: Sequences(beginning),
        settings=settings(max_examples=EXAMPLES, stateful_step_count=25, phases=phases),
    )
